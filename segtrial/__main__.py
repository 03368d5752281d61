from segtrial.cli.main import main

main()
