# %% [markdown]
# # Diabetes among Pima women: maximum likelihood against a Normal prior
#
# The US National Institute of Diabetes and Digestive and Kidney Diseases tested 768 adult Pima women for diabetes.
# We model the log odds of a positive test as linear in eight measurements, first by maximum likelihood and then under
# a Normal prior, and ask what the prior buys.
#
# In five columns a 0 is impossible (nobody has a body mass index of 0) and stands for a missing value. Taken at face
# value those zeros would bias every coefficient, so we keep the 392 complete cases. The results describe those women,
# who may differ from the rest.

# %%
from pathlib import Path

import faraway.datasets.pima
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxshrink as js
from jaxshrink import plots

output = Path("build")
output.mkdir(exist_ok=True)

pima = faraway.datasets.pima.load()
pima = pima[(pima[["glucose", "diastolic", "triceps", "insulin", "bmi"]] > 0).all(axis=1)]
held_out = pima.sample(frac=1 / 2, random_state=0)
training = pima.drop(held_out.index)

# The held-out rows take the training rows' centres and scales, so nothing of them leaks into the fit.
X, y = js.standardize(training.drop(columns="test")), training["test"]
X_test, y_test = js.standardize(held_out, like=training.drop(columns="test")), held_out["test"]

# %% [markdown]
# ## Maximum likelihood
#
# The standard errors come from the Fisher information, the curvature of the log-likelihood at its maximum. As the
# columns are standardised, an odds ratio is the factor by which one standard deviation multiplies the odds.

# %%
mle = js.infer(X, y, js.Binomial())
print(mle.summary())
print(mle.odds_ratios(method="profile"))

# %% [markdown]
# ## Tests
#
# Wald's z treats the log-likelihood as a parabola. The likelihood-ratio test does not: it refits without the column
# and takes the rise in deviance. Its signed root is on the scale of z, so the two can be read side by side. They agree
# for small effects, and part for large ones, where the likelihood ratio is the one to trust.

# %%
dropped = mle.drop1()
print(dropped)
print(pd.DataFrame({"Wald z": mle.statistic[1:], "signed root": dropped.signed_root}, X.columns).round(2))

# %% [markdown]
# Columns that are each dispensable may not be dispensable together, as they can stand in for one another. `compare`
# tests them jointly. And 0 is not the only value worth testing: does one standard deviation of glucose double the odds?

# %%
smaller = js.infer(X[["glucose", "bmi", "diabetes", "age"]], y, js.Binomial())
print(js.compare(smaller, mle))
print(mle.test("glucose", np.log(2), method="lr"))

# %% [markdown]
# ## A Normal prior
#
# Suppose we believe that one standard deviation of a measurement seldom changes the odds more than e-fold. That is a
# Normal prior with mean 0 and standard deviation 0.5 on each coefficient. The estimate is now the posterior mode (MAP),
# and the curvature there gives a Normal approximation to the posterior (Laplace's), and so credible intervals.
#
# The prior pulls the large estimates towards 0, and narrows every interval.

# %%
prior = js.GaussianPrior(scale=0.5)
posterior = js.infer(X, y, js.Binomial(), prior)
print(posterior.summary())

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharex=True, layout="constrained")
plots.intervals(mle, ax=left).set_title("Maximum likelihood")
plots.intervals(posterior, ax=right).set_title("Normal prior, sd 0.5")
figure.savefig(output / "pima_intervals.png")

# %% [markdown]
# ## Held-out error
#
# We score the predicted probabilities by their root mean squared error, and the predicted classes by the share that
# are wrong. One split is a noisy judge, so we average over 100 random training sets of each size, and score each fit on
# the rows that it did not see.
#
# With 40 rows the classes are sometimes separated, and then the likelihood has no maximum. `fit` says so, and we leave
# those draws out for both methods, which flatters maximum likelihood. Under the prior an estimate always exists.


# %%
def errors(fit, X, y):
    rmse = np.sqrt(np.mean((y - fit.predict(X)) ** 2))
    return {"RMSE": rmse, "misclassification": np.mean(fit.predict(X, kind="class") != y)}


print(pd.DataFrame({"MLE": errors(mle.fit, X_test, y_test), "MAP": errors(posterior.fit, X_test, y_test)}).round(3))

rng = np.random.default_rng(0)
columns, outcome = pima.drop(columns="test").to_numpy(), pima["test"].to_numpy()
scores, separated = [], 0
for size in np.repeat([40, 80, 160, 320], 100):
    seen, unseen = np.split(rng.permutation(len(pima)), [size])
    scaled = js.standardize(columns, like=columns[seen])
    try:
        fits = {"MLE": js.fit(scaled[seen], outcome[seen], js.Binomial())}
    except js.NoSolutionError:
        separated += 1
        continue
    fits["MAP"] = js.fit(scaled[seen], outcome[seen], js.Binomial(), prior)
    scores += [
        {"rows": size, "method": name} | errors(fit, scaled[unseen], outcome[unseen]) for name, fit in fits.items()
    ]

means = pd.DataFrame(scores).groupby(["rows", "method"]).mean().unstack()
print(means.round(3))
print(f"No maximum-likelihood estimate existed in {separated} draws.")
assert means.loc[40, ("RMSE", "MAP")] < means.loc[40, ("RMSE", "MLE")]

figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for ax, measure in zip(axes, ["RMSE", "misclassification"], strict=True):
    means[measure].plot(ax=ax, marker="o", xticks=means.index, xlabel="training rows", ylabel=f"held-out {measure}")
figure.savefig(output / "pima_errors.png")

# %% [markdown]
# The prior helps most where the data are fewest. With 40 rows it gives clearly better probabilities and classes. By 320
# rows the likelihood has swamped it, and the two methods are hard to tell apart.
