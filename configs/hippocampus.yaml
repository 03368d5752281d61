# Decathlon Task04: do the unlabelled scans help when only two, or eight, scans are labelled?
#   segtrial compare Task04_Hippocampus -c configs/hippocampus.yaml
steps: 800
compare:
  labelled: [2, 8]
  seeds: 3
