"""The type I error rate of `compare` on two equally accurate recipes, with the plain t-test as a baseline.

python -m experiments.benchmarks.type_i_error
"""

from tests.support.simulated_studies import SCENARIOS, compute_rejection_rates

if __name__ == "__main__":
    for name, (simulate, parameters) in SCENARIOS.items():
        rate, baseline_rate = compute_rejection_rates(simulate, 4000, **parameters)
        print(f"{name:36} compare {rate:5.1%}   plain t-test {baseline_rate:5.1%}")
