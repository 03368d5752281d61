# Decathlon Task04: do the unlabelled crops help when only two, or eight, are labelled?
#   segtrial compare Task04_Hippocampus -c configs/hippocampus.yaml
steps: 800
compare:
  labelled: [2, 8]
  seeds: 3
