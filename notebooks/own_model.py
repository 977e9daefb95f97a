# %% [markdown]
# # A model of your own
#
# A new model needs only its log density. Here a robust regression goes from that to a cross-validated lasso, standard
# errors and a bootstrap. JAX supplies every derivative.
#
# The data are the weekly wages, in dollars, of 2000 men in the 1988 US Current Population Survey. A few earn ten times
# the typical wage, and least squares gives those few a large say. The columns are years of education and of experience,
# and indicators for being Black (`race`), living in a metropolitan area (`smsa`), part-time work (`pt`) and the region.

# %%
from pathlib import Path

import faraway.datasets.uswages
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxshrink as js
from jaxshrink import plots

output = Path("build")
output.mkdir(exist_ok=True)

wages = faraway.datasets.uswages.load()
X, y = wages[["educ", "exper", "race", "smsa", "pt", "ne", "mw", "so"]], wages["wage"]
least_squares = js.infer(X, y, cov="hc1")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
plots.residuals(least_squares, ax=left)
plots.residuals(least_squares, "qq", ax=right)
figure.savefig(output / "own_model_residuals.png")

# %% [markdown]
# ## The likelihood
#
# Student's t has heavy tails, so a distant point surprises it little and pulls on the fit little. `log_prob` is written
# for one row, and the settings are annotated fields. We fix the degrees of freedom at 4, and take the width from the
# median absolute residual, which the high earners cannot inflate.


# %%
class StudentT(js.Likelihood):
    width: float
    df: float = 4.0

    def log_prob(self, eta, y):
        return jax.scipy.stats.t.logpdf(y, self.df, loc=eta, scale=self.width)


# Half of a t on 4 degrees of freedom lies within 0.741 widths of its centre.
student = StudentT(width=np.median(np.abs(least_squares.residuals)) / 0.741)

# %% [markdown]
# ## A lasso, cross-validated
#
# The new likelihood combines with any prior. The held-out loss is its own deviance, `-2 * log_prob`. Education,
# part-time work and experience enter first, and the regions (`ne`, `mw`, `so`) last.

# %%
cv = js.cross_validate(X, y, student, js.LaplacePrior())
print(cv.best_1se)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
plots.coefficient_path(cv.path, standardized=True, ax=left)
plots.cv_curve(cv, ax=right)
figure.savefig(output / "own_model_lasso.png")

# %% [markdown]
# ## Standard errors
#
# We return to all the columns, as tests on those that a lasso chose would be too bold. With only `log_prob` to go on,
# `infer` inverts the observed information. That is right if the errors do follow this t. They do not, since wages are
# skewed and spread more as they rise, so we also take the sandwich, which does not trust the model.

# %%
robust = js.infer(X, y, student)
sandwich = js.infer(X, y, student, cov="hc0")
print(sandwich.summary())

# %% [markdown]
# ## A bootstrap in one `vmap`
#
# Drawing rows with replacement is the same as weighting each row by the number of times that it was drawn. The shapes
# then never change, so `vmap` makes all the refits one compiled computation. Nothing can be raised under `vmap`: a
# refit that failed would have a status other than 0 and NaN coefficients, so we check. JAX computes in float32 here,
# which is ample for a standard error.

# %%
counts = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), size=500)
refits = jax.jit(jax.vmap(lambda weights: js.fit(X, y, student, weights=weights, init=robust.fit)))(counts)
assert np.all(refits.status == js.Status.OK)
bootstrap_se = np.std(np.asarray(refits.coef), axis=0, ddof=1)

table = {
    ("least squares", "estimate"): least_squares.params[1:],
    ("least squares", "sandwich"): least_squares.se[1:],
    ("Student's t", "estimate"): robust.params[1:],
    ("Student's t", "information"): robust.se[1:],
    ("Student's t", "sandwich"): sandwich.se[1:],
    ("Student's t", "bootstrap"): bootstrap_se,
}
print(pd.DataFrame(table, X.columns).astype(float).round(1))
assert np.allclose(bootstrap_se, sandwich.se[1:], rtol=0.15)

# %% [markdown]
# The bootstrap agrees with the sandwich, and both are smaller than the standard errors of least squares. The two fits
# answer different questions, though. Least squares describes the mean wage, and Student's t the typical wage, which
# with skewed errors is lower.
