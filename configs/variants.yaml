# Does 2D do as well as 3D, and does a lower learning rate help?
#   segtrial compare DATA -c configs/variants.yaml
minutes: 2
compare:
  methods: [supervised]
  seeds: 3
  variants:
    3d:
    2d: {dimensions: 2}
    3d-slow: {learning_rate: 0.001}
