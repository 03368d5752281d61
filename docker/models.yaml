# The models to retrain. Paths are as the runner sees them: SEGTRIAL_DATA is mounted at /data.
# For example:
#   models:
#     - name: pancreas
#       data: /data/Task07_Pancreas
#       cron: "0 2 * * *"
#       timezone: Europe/Berlin
#       settings: {minutes: 120}
models: []
