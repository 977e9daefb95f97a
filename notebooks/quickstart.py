# %% [markdown]
# # Quickstart
#
# One call takes a table and a response to a tuned model. Here it is three times, on real data from the `faraway`
# package: ridge and the lasso for a numeric response, and logistic regression under a Normal prior for a binary one.

# %%
from pathlib import Path

import faraway.datasets.pima
import faraway.datasets.prostate
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxshrink as js
from jaxshrink import plots

output = Path("build")
output.mkdir(exist_ok=True)


def split(frame, response):
    """Two thirds of the rows to train on and a third to test on, each as predictors and response."""
    test = frame.sample(frac=1 / 3, random_state=0)
    return [(part.drop(columns=response), part[response]) for part in (frame.drop(test.index), test)]


# %% [markdown]
# ## Prostate cancer: ridge and the lasso
#
# Stamey and others (1989) measured eight things in 97 men, to predict the log of prostate-specific antigen. The prior
# is all that differs between the two methods: a Normal one shrinks every coefficient, and a Laplace one sets some to
# exactly zero. `cross_validate` chooses its weight `lam` by ten-fold cross-validation on the training rows. `best` has
# the least error, and `best_1se` is the simplest model within one standard error of it.

# %%
(X, y), (X_test, y_test) = split(faraway.datasets.prostate.load(), "lpsa")
ridge = js.cross_validate(X, y, prior=js.GaussianPrior())
lasso = js.cross_validate(X, y, prior=js.LaplacePrior())
print(ridge, lasso, sep="\n\n", end="\n\n")

fits = {"least squares": js.fit(X, y), "ridge": ridge.best, "lasso": lasso.best, "lasso 1se": lasso.best_1se}
table = {name: [fit.intercept, *fit.coef, np.mean((y_test - fit.predict(X_test)) ** 2)] for name, fit in fits.items()}
print(pd.DataFrame(table, ["(intercept)", *X.columns, "held-out mse"]).round(3), end="\n\n")

# %% [markdown]
# The path shows the order in which the lasso admits the columns, and the curve shows what each step buys.

# %%
for name, result in {"ridge": ridge, "lasso": lasso}.items():
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    plots.coefficient_path(result.path, standardized=True, ax=left).set_title(f"Prostate data: {name} path")
    plots.cv_curve(result, ax=right).set_title("Ten-fold cross-validation")
    figure.savefig(output / f"prostate_{name}.png", dpi=110)

# %% [markdown]
# ## Diabetes among Pima women: a logistic MAP estimate
#
# These 768 records come from the National Institute of Diabetes and Digestive and Kidney Diseases. With a `Binomial`
# likelihood the same call tunes the posterior mode of a logistic regression. (Zeros that stand for missing
# measurements are left in, as is usual with this set.)

# %%
(X, y), (X_test, y_test) = split(faraway.datasets.pima.load(), "test")
logistic = js.cross_validate(X, y, js.Binomial(), js.GaussianPrior())
print(logistic, logistic.best, sep="\n\n", end="\n\n")

wrong = np.mean(logistic.predict(X_test, kind="class") != y_test)
print(f"held-out misclassification {wrong:.3f}, against {y_test.mean():.3f} for always guessing no diabetes")
print(f"held-out RMSE of the probabilities {np.sqrt(np.mean((y_test - logistic.predict(X_test)) ** 2)):.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
plots.coefficient_path(logistic.path, standardized=True, ax=left).set_title("Pima data: logistic MAP path")
plots.cv_curve(logistic, ax=right).set_title("Ten-fold cross-validation")
figure.savefig(output / "pima_map.png", dpi=110)
print(f"\nThe plots are in {output}/.")
