"""Train, score and predict without Prefect or MLflow: python train_and_predict.py DATA SCANS OUT [STEPS]"""

import sys

from segtrial import library

data, scans, out, *steps = sys.argv[1:]
settings = library.Settings(steps=int(steps[0]) if steps else 500)

prepared = library.prepare(data, settings)
trained = library.train_model(prepared, f"{out}/run")
scores = library.score(trained)
print(f"Dice {scores.metrics['dice']:.3f} after {trained.steps} steps")

masks = library.predict(trained.model, scans, f"{out}/masks")
print(f"Wrote {len(masks.outputs)} masks; {len(masks.errors)} scans failed")
