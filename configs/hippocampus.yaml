# Decathlon Task04: do 336 unlabelled crops help when only two are labelled?
#   segtrial compare Task04_Hippocampus -c configs/hippocampus.yaml
experiment: hippocampus
steps: 800
compare:
  methods: [supervised, mean-teacher, mixmatch]
  labelled: [2]
  seeds: 1
