# A 2D model: it trains on whole slices and is scored on whole volumes.
#   segtrial train DATA -c configs/slices.yaml
dimensions: 2
minutes: 5
