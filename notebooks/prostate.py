# %% [markdown]
# # Prostate cancer: least squares, best subset, ridge and the lasso
#
# Stamey and colleagues (1989) measured the log of prostate-specific antigen, `lpsa`, and eight clinical predictors in
# 97 men. Chapter 3 of *The Elements of Statistical Learning* fits 67 of them and tests on the other 30. We follow its
# first edition, whose data are those of the `faraway` package: one value of `lweight` was corrected later.
#
# As in the book, the predictors are standardised over all 97 rows, so each coefficient is the effect of one standard
# deviation. Ridge with `scale=1` then penalises the coefficients just as they are. The lasso keeps the default
# scale, which `lars` uses, and so standardises the training rows afresh.

# %%
from pathlib import Path

import faraway.datasets.prostate
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxshrink as js
from jaxshrink import plots

output = Path("build")
output.mkdir(exist_ok=True)

prostate = faraway.datasets.prostate.load()
predictors, lpsa = js.standardize(prostate.drop(columns="lpsa")), prostate["lpsa"]

# The book's test rows, counting from 1.
TEST_ROWS = [7, 9, 10, 15, 22, 25, 26, 28, 32, 34, 36, 42, 44, 48, 49]
TEST_ROWS += [50, 53, 54, 55, 57, 62, 64, 65, 66, 73, 74, 80, 84, 95, 97]
is_test = np.isin(np.arange(1, 98), TEST_ROWS)
X, y = predictors[~is_test], lpsa[~is_test]


def squared_errors(fit):
    """On each of the test rows."""
    return np.asarray(lpsa[is_test] - fit.predict(predictors[is_test])) ** 2


# %% [markdown]
# ## Least squares
#
# Each t statistic asks whether a predictor adds anything *given all the others*. The cancer's volume `lcavol` plainly
# does. `lcp` rises with `lpsa` when taken alone, yet its coefficient is negative, because it is correlated with
# `lcavol`. Correlated predictors make least squares unsteady, and the rest of this notebook is about remedies.

# %%
least_squares = js.infer(X, y)
print(least_squares.summary())
print(f"\ntest error {squared_errors(least_squares.fit).mean():.3f}")
assert round(squared_errors(least_squares.fit).mean(), 3) == 0.586

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
plots.intervals(least_squares, ax=left)
plots.residuals(least_squares, ax=right)
figure.savefig(output / "prostate_least_squares.png")

# %% [markdown]
# Four predictors are not significant one at a time. That does not show that all four can go together, which is a
# question for an F test. Its p-value of 0.17 is no evidence that they are needed.

# %%
print(js.compare(js.infer(X.drop(columns=["age", "lcp", "gleason", "pgg45"]), y), least_squares))

# %% [markdown]
# ## Best subsets
#
# The first remedy is to keep only some predictors. The plot shows all 256 subsets, and the line joins the best of
# each size. The residual sum of squares can only fall as the size grows, so it cannot choose the size. Cp and AIC
# charge about 2 for each coefficient, and BIC charges log(67) = 4.2, which is why it stops so much sooner.

# %%
subsets = js.subsets(X, y, runners_up=69)  # no size has more than 70 subsets
print(subsets)

figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
axes[0].plot(subsets.runners_up.sizes, subsets.runners_up.rss, ".", color="0.7")
for ax, criterion in zip(axes, ("rss", "cp", "bic"), strict=True):
    plots.subset_criteria(subsets, criterion, ax=ax)
figure.savefig(output / "prostate_subsets.png")

# %% [markdown]
# ## Ridge and the lasso
#
# A subset keeps a coefficient whole or drops it. Shrinkage pulls every coefficient smoothly towards 0. Ridge penalises
# the sum of their squares, and its effective degrees of freedom run from 0 to the 8 of least squares. The lasso
# penalises the sum of their sizes, and s is that sum as a fraction of least squares'. Ridge's coefficients are never
# exactly 0, but the lasso's leave 0 one at a time, along straight lines whose knots `lars` finds exactly.

# %%
ridge, lasso = js.GaussianPrior(scale=1), js.LaplacePrior()
ridge_path, knots = js.path(X, y, prior=ridge), js.lars(X, y)
print(knots)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), sharey=True, layout="constrained")
plots.coefficient_path(ridge_path, "df", ax=left).set_title("ridge")
plots.coefficient_path(knots, "s", ax=right).set_title("lasso")
figure.savefig(output / "prostate_profiles.png")

# %% [markdown]
# ## How much to shrink
#
# Tenfold cross-validation uses the training rows alone, with the same folds for every method. The subset search is
# repeated inside each fold: columns chosen on all 67 rows would already have seen the rows that judge them.
#
# The curves are flat near their minima and their error bars are wide, so the place of the minimum is mostly luck. The
# one-standard-error rule takes the simplest model that is within one bar of the best.

# %%
validated = {
    "best subset": js.cross_validate_subsets(X, y),
    "ridge": js.cross_validate(X, y, prior=ridge),
    "lasso": js.cross_validate(X, y, prior=lasso),
}
figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
for ax, (name, result) in zip(axes, validated.items(), strict=True):
    plots.cv_curve(result, ax=ax).set(title=name, ylabel="held-out squared error")
    ax.label_outer()
figure.savefig(output / "prostate_cross_validation.png")

# %% [markdown]
# ## The comparison
#
# Here is each method at its one-standard-error choice. All three simpler models predict the test rows better than
# least squares, having traded a little bias for less variance. But the last line is the standard error of each test
# error: with 30 rows, the ranking of the methods should not be taken far.

# %%
fits = {"least squares": least_squares.fit} | {name: result.best_1se for name, result in validated.items()}
comparison = pd.DataFrame(
    {
        name: [fit.intercept, *fit.coef, fit.df, squared_errors(fit).mean(), pd.Series(squared_errors(fit)).sem()]
        for name, fit in fits.items()
    },
    index=["(intercept)", *X.columns, "df", "test error", "its standard error"],
)
print(comparison.round(3).replace(0, np.nan).to_string(na_rep=""))

# %% [markdown]
# ## What reproduces
#
# The textbook's figures for ridge are 4.16 degrees of freedom at a `lam` near 39, and a generalised cross-validation
# (GCV) score that is least near `lam` = 5. `fit` can solve for the `lam` that gives a chosen df.

# %%
at_39, at_df = js.fit(X, y, prior=ridge, lam=39), js.fit(X, y, prior=ridge, df=4.16)
left_out = js.leave_one_out(X, y, prior=ridge, lams=np.linspace(4, 7, 61))
print(f"lam 39 gives df {at_39.df:.3f} and test error {squared_errors(at_39).mean():.3f}")
print(f"df 4.16 needs lam {at_df.lam:.2f} and gives test error {squared_errors(at_df).mean():.3f}")
print(f"GCV is least at lam {left_out.lams[np.argmin(left_out.gcv)]:.1f}")

# %% [markdown]
# - The least-squares test error of 0.586 is reproduced.
# - The ridge figures are close, but not exact: `lam` = 39 gives df 4.13, and df 4.16 needs `lam` = 38.4.
# - GCV is least at 5.6, not 5. Such a minimum moves with small conventions. R's `lm.ridge`, which rescales the training
#   rows and does not count the intercept, finds 4.9.
# - The cross-validated choices do not reproduce: ridge's is 3.7 degrees of freedom here, not 4.16. They depend on how
#   the rows fall into folds, and we do not have the book's folds, so the shrunken columns of the comparison are not the
#   book's either. Pass another `seed` to see how far they move.
