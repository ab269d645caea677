"""From a Kaggle download to a submission: train, refit on every labeled example, predict and report.

python experiments/examples/kaggle_digits.py DIRECTORY    # with train.csv, test.csv and sample_submission.csv
"""

import sys

import jaxdigits as jd

data = jd.load_data(sys.argv[1])
run = jd.fit("mnist-cnn-bn", data, out="runs/kaggle", resume=True)
print(run.validation)
print(jd.report(run, data))

final = jd.refit(run, data, out="runs/kaggle-refit", resume=True)
jd.predict(final, data).to_submission("runs/submission.csv", like=data.sample_submission)
print("runs/submission.csv")
