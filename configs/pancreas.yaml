# Decathlon Task07: the pancreas and its tumours in whole abdominal CT.
#   segtrial download pancreas data
#   segtrial train data/Task07_Pancreas -c configs/pancreas.yaml
# Spacing, patch and network are left to the planner, which fits them to this budget and your hardware.
experiment: pancreas
name: pancreas
minutes: 120
normalisation: ct

# For one label that covers the whole gland, write `pancreas: [1, 2]` alone.
labels:
  pancreas: [1]
  cancer: [2]

# A tumour can cut the gland's label in two, so let tuning cases decide whether post-processing keeps only the main part.
tuning_cases: 10
