"""`infer` and its relatives on concrete data, against closed forms and statsmodels. R's answers are in conformance."""

import pickle
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, softmax

import jaxshrink as js
from jaxshrink.inference.distributions import critical_value, two_sided_p

N, P = 60, 3
_rng = np.random.default_rng(1)
X = _rng.normal(size=(N, P)) * [1, 5, 0.2] + [0, 10, 1]
A = sm.add_constant(X)
ETA = 0.3 + (X - X.mean(0)) @ [0.8, -0.1, 0]
Y = ETA + _rng.normal(size=N)
LABELS = _rng.binomial(1, expit(ETA))
CLASSES = (ETA[:, None] * [0, 1, -1] + _rng.gumbel(size=(N, 3))).argmax(1)
WEIGHTS = _rng.uniform(0.2, 3, N)
COUNTS = _rng.integers(0, 4, N)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=Y, g=np.array(list("pqr"))[np.arange(N) % 3])
SMALL_X, SMALL_Y = [0, 1, 2, 3], [1, 3, 2, 6]


def close(actual, expected, rtol=1e-8):
    assert_allclose(actual, expected, rtol=rtol, atol=rtol * 1e-3 * np.abs(expected).max())


def glm(y, design=A, **keywords):
    return sm.GLM(y, design, sm.families.Binomial(), **keywords).fit(tol=1e-13)


def ends(frame, prefix):
    return frame[[f"{prefix}_ci_lower", f"{prefix}_ci_upper"]].to_numpy().T


class StudentT(js.Likelihood):
    def log_prob(self, eta, y):
        return -2.5 * jnp.log1p((y - eta) ** 2 / 4)


class Smooth(js.Prior):
    def log_prob(self, coef):
        return -jnp.sum(jnp.diff(coef) ** 2) / 2 - jnp.sum(jnp.cosh(coef))


# Columns


def test_standardize_applies_the_training_centres_and_scales_to_new_rows():
    close(js.standardize(X), stats.zscore(X, ddof=1))
    train, new = FRAME[["a", "b"]][:40], FRAME[["b", "a"]][40:]
    pd.testing.assert_frame_equal(js.standardize(new, like=train), (new[["a", "b"]] - train.mean()) / train.std())
    assert_array_equal(js.standardize([0.1] * 7), np.zeros(7))
    with pytest.raises(js.InputError, match="2 rows"):
        js.standardize(X[:1])


def test_orthogonalize_is_regression_on_the_earlier_columns():
    Z, gamma = result = js.orthogonalize(X)
    for j in range(1, 1 + P):
        close(Z[:, j], sm.OLS(A[:, j], A[:, :j]).fit().resid)
    close(Z @ gamma, A)
    assert_array_equal(np.tril(gamma), np.eye(1 + P))
    close(result.regress(Y), sm.OLS(Y, A).fit().params)
    close(js.orthogonalize(X, intercept=False).regress(Y), sm.OLS(Y, X).fit().params)
    with pytest.raises(js.NoSolutionError, match="column 3"):
        js.orthogonalize(np.column_stack([X, X[:, 0] - 0.3 * X[:, 1] + 1]))


@pytest.mark.parametrize("df", [None, 0.5, 2, 7.5, 1e3, 1e8])
def test_tails_and_critical_values(df):
    truth, df = (stats.norm, None) if df is None else (stats.t(df), np.float64(df))
    t = np.array([0, 1e-3, -0.5, 2, 8, 30])
    assert_allclose(two_sided_p(t, df), 2 * truth.sf(abs(t)), rtol=1e-11)
    for level in (0.01, 0.5, 0.95, 1 - 1e-9):
        assert_allclose(critical_value(level, df), truth.isf((1 - level) / 2), rtol=1e-11)


# Least squares


@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares(intercept):
    ours, truth = js.infer(X, Y, intercept=intercept), sm.OLS(Y, A if intercept else X).fit()
    influence = truth.get_influence()
    close([ours.r_squared, ours.adjusted_r_squared], [truth.rsquared, truth.rsquared_adj])
    close([ours.aic, ours.bic], [truth.aic + 2, truth.bic + np.log(N)])  # R counts the variance
    close([ours.fitted, ours.residuals], [truth.fittedvalues, truth.resid])
    close(ours.leverage, influence.hat_matrix_diag)
    close(ours.standardized_residuals, influence.resid_studentized_internal)
    assert f"F-statistic: {truth.fvalue:.4g} on 3 and {truth.df_resid:.0f} DF" in ours.summary()

    new = truth.get_prediction(2 * X[:5] if not intercept else sm.add_constant(2 * X[:5])).summary_frame(alpha=0.2)
    for interval, prefix in {"confidence": "mean", "prediction": "obs"}.items():
        predicted = ours.predict(2 * X[:5], interval=interval, level=0.8)
        close([predicted.lower, predicted.upper], ends(new, prefix))

    joint, f_test = ours.test(["x0", -1], [1, 2]), truth.f_test((np.eye(P + intercept)[[int(intercept), -1]], [1, 2]))
    close([joint.statistic, joint.p_value], [f_test.fvalue, f_test.pvalue])


def test_least_squares_is_the_exact_solution_rounded():
    x = np.arange(1.0, 22)
    design, y = x[:, None] ** np.arange(7), np.round(1e7 * np.sin(x))
    exact = np.vectorize(Fraction, otypes=[object])
    system = exact(design).T @ exact(np.column_stack([design, y]))
    for j in range(7):
        system[j] /= system[j, j]
        system -= np.outer(np.where(np.arange(7) == j, 0, system[:, j]), system[j])
    ours = js.infer(design[:, 1:], y)
    assert_allclose(ours.params, system[:, -1].astype(float), rtol=1e-15)
    assert_array_equal(ours.fit.coef, ours.params[1:])


def test_a_known_sigma_gives_z_and_chi_squared():
    ours, truth = js.infer(X, Y, js.Gaussian(sigma=2)), sm.OLS(Y, A).fit()
    close(ours.cov, 4 * truth.normalized_cov_params)
    close(ours.log_likelihood, stats.norm.logpdf(truth.resid, scale=2).sum())
    close(ours.drop1().p_value, 2 * stats.norm.sf(abs(ours.statistic[1:])))
    close(js.compare(js.infer(X[:, :2], Y, js.Gaussian(sigma=2)), ours).statistic, ours.statistic[-1] ** 2)


def test_tests_of_deviance_do_not_depend_on_the_covariance():
    close(js.infer(X, Y, cov="hc3").drop1().statistic, sm.OLS(Y, A).fit().tvalues[1:] ** 2)
    close(js.infer(X, Y, cov="hc3").confint(method="profile"), sm.OLS(Y, A).fit().conf_int(), 1e-6)


# Weights


@pytest.mark.parametrize(("cov", "se"), [("fisher", 0.36264), ("hc0", 0.31337), ("hc3", 0.75080)])
def test_whole_weights_are_repeated_rows(cov, se):
    assert js.infer(SMALL_X, SMALL_Y, weights=[3, 1, 1, 1], cov=cov).se[1] == pytest.approx(se, abs=5e-6)
    ours, rows = js.infer(X, Y, weights=COUNTS, cov=cov), np.repeat(np.arange(N), COUNTS)
    truth = sm.OLS(Y[rows], A[rows]).fit(cov_type="nonrobust" if cov == "fisher" else cov.upper())
    close(ours.cov, truth.cov_params())
    close(ours.leverage, np.bincount(rows, truth.get_influence().hat_matrix_diag, N))
    close(ours.standardized_residuals[rows], truth.get_influence().resid_studentized_internal)
    close(ours.residuals, Y - A @ truth.params)


@pytest.mark.parametrize("cov", ["fisher", "hc1", "hc2"])
def test_precision_weights(cov):
    weights, kept = WEIGHTS * (COUNTS > 0), COUNTS > 0
    ours = js.infer(X, Y, weights=weights, weight_kind="precision", cov=cov)
    truth = sm.WLS(Y[kept], A[kept], weights[kept]).fit(cov_type="nonrobust" if cov == "fisher" else cov.upper())
    close(ours.cov, truth.cov_params())
    close([ours.log_likelihood, ours.df_residual, ours.r_squared], [truth.llf, truth.df_resid, truth.rsquared])
    predicted = ours.predict(X[:2], interval="prediction", weights=[1, 4])
    close(predicted.se, truth.get_prediction(A[:2], weights=np.array([1, 4])).se_obs)
    with pytest.raises(js.InputError, match="weights"):
        ours.predict(X[:2], interval="prediction")


def test_sampling_weights_take_a_sandwich_and_have_no_scale():
    ours, scaled = (js.infer(X, Y, weights=c * WEIGHTS, weight_kind="sampling") for c in (1, 1000))
    close(ours.cov, sm.WLS(Y, A, WEIGHTS).fit(cov_type="HC1").cov_params())
    close([*scaled.se, scaled.dispersion], [*ours.se, ours.dispersion])
    with pytest.raises(js.InputError, match="sampling"):
        ours.drop1()


def test_a_proportion_is_one_observation_of_its_trials():
    trials = COUNTS + 2
    successes = np.random.default_rng(2).binomial(trials, expit(ETA))
    ours = js.infer(X, successes / trials, js.Binomial(), weights=trials, cov="hc0")
    truth = glm(np.column_stack([successes, trials - successes]))
    close([ours.aic, ours.deviance, ours.df_residual], [truth.aic, truth.deviance, truth.df_resid])
    scores = (successes - trials * truth.mu)[:, None] * A
    close(ours.cov, truth.cov_params() @ scores.T @ scores @ truth.cov_params(), 1e-6)


def test_a_wild_row_of_weight_0_is_absent():
    wild = np.vstack([X, np.full(P, 1e200)])
    ours = js.infer(wild, np.append(LABELS, 0), js.Binomial(), weights=np.arange(N + 1) < N, cov="hc3")
    close(ours.cov, js.infer(X, LABELS, js.Binomial(), cov="hc3").cov)
    assert ours.leverage[-1] == ours.standardized_residuals[-1] == 0


# Logistic regression and the other likelihoods


def test_logistic_regression():
    ours, truth = js.infer(X, LABELS, js.Binomial()), glm(LABELS)
    close([ours.null_deviance, ours.bic], [truth.null_deviance, truth.bic_llf])
    close(ours.misclassification, np.mean((truth.mu > 0.5) != LABELS))
    close(ours.standardized_residuals, truth.get_influence().resid_studentized, 1e-6)
    ratios, predicted, new = ours.odds_ratios(), ours.predict(X[:4]), truth.get_prediction(A[:4]).summary_frame()
    close([ratios.estimate, ratios.lower, ratios.upper], np.exp([truth.params, *truth.conf_int().T]), 1e-6)
    close([predicted.se, predicted.lower, predicted.upper], [new["mean_se"], *ends(new, "mean")], 1e-6)


@pytest.mark.parametrize("index", [0, 2])
def test_a_coefficient_at_any_value(index):
    ours, truth = js.infer(X, LABELS, js.Binomial()), glm(LABELS)
    rise = glm(LABELS, np.delete(A, index, 1), offset=0.25 * A[:, index]).deviance - truth.deviance
    z = (truth.params[index] - 0.25) / truth.bse[index]
    close(ours.test(index, 0.25).signed_root, z, 1e-6)
    close(ours.test(index, 0.25, "lr").signed_root, np.sign(z) * np.sqrt(rise))
    for end in ours.confint(0.9, "profile")[index]:
        close(ours.test(index, end, "lr").p_value, 0.1, 1e-6)


def test_refits_keep_the_offset():
    ours = js.infer([0, 0, 1, 1], [1, 2, 3, 12], js.Poisson(), offset=np.log([1, 2, 1, 4]))
    assert ours.drop1().statistic == pytest.approx([3.7649], abs=5e-5)
    assert ours.null_deviance == pytest.approx(3.7649, abs=5e-5)


def test_multinomial_is_reported_against_the_first_class():
    ours = js.infer(X, np.array(list("uvw"))[CLASSES], js.Multinomial())
    truth = sm.MNLogit(CLASSES, A).fit(disp=False, tol=1e-12)
    assert ours.names[:2] == ("v: (intercept)", "v: x0")
    close(ours.params, truth.params.T.ravel(), 1e-6)
    close(ours.cov, truth.cov_params(), 1e-6)
    close([ours.aic, ours.leverage.sum()], [truth.aic, 8])
    close(ours.drop1().statistic[0], 2 * (truth.llf - sm.MNLogit(CLASSES, A[:, [0, 2, 3]]).fit(disp=False).llf), 1e-6)
    close(ours.test("x0").statistic, truth.wald_test(np.eye(8)[[1, 5]], scalar=True).statistic, 1e-6)
    scores = truth.model.score_obs(truth.params.T.ravel())
    close(js.infer(X, CLASSES, js.Multinomial(), cov="hc0").cov, ours.cov @ scores.T @ scores @ ours.cov, 1e-6)
    with pytest.raises(js.InputError, match="wald"):
        ours.confint(method="profile")


def test_an_own_likelihood_and_prior_use_the_observed_information():
    y = Y + 30 * (np.arange(N) < 4)  # rows whose curvature is negative
    ours = js.infer(X, y, StudentT(), Smooth(), lam=2)
    r, differences = y - A @ ours.params, np.diff(np.eye(P), axis=0)
    information = A.T * (5 * (4 - r**2) / (4 + r**2) ** 2) @ A
    information[1:, 1:] += 2 * (differences.T @ differences + np.diag(np.cosh(ours.params[1:])))
    close(ours.cov, np.linalg.inv(information))
    close(ours.residuals, r)
    assert "Posterior mode" in repr(ours)


# The Bayesian view


def test_ridge_is_the_posterior_mean_at_lam_sigma_squared_over_tau_squared():
    sigma, tau, centred = 1.5, 0.4, X - X.mean(0)
    # Conditioning the joint normal of (coef, y), with no penalty and no normal equations.
    gain = tau**2 * centred.T @ np.linalg.inv(tau**2 * centred @ centred.T + sigma**2 * np.eye(N))
    mean, cov = gain @ (Y - Y.mean()), tau**2 * (np.eye(P) - gain @ centred)
    posterior = js.infer(X, Y, js.Gaussian(sigma), js.GaussianPrior(scale=tau))
    close(posterior.params[1:], mean)
    close(posterior.cov[1:, 1:], cov)
    close(posterior.confint(0.9)[1:].T, stats.norm.interval(0.9, mean, np.sqrt(np.diag(cov))))

    ridge = js.infer(X, Y, prior=js.GaussianPrior(scale=1), lam=sigma**2 / tau**2)
    close(ridge.params[1:], mean)
    close(ridge.dispersion, np.sum(ridge.residuals**2) / (N - 1 - np.trace(centred @ gain)))
    close(ridge.cov, posterior.cov * ridge.dispersion / sigma**2)
    assert "Posterior mean" in ridge.summary()


def test_a_posterior_exists_for_dependent_and_constant_columns_and_few_rows():
    design = np.column_stack([X, X[:, 0], np.ones(N)])[:4]
    ours, ones = js.infer(design, Y[:4], js.Gaussian(1.0), js.GaussianPrior(scale=2)), np.ones((4, 1))
    design = np.hstack([ones, design])
    close(ours.cov, np.linalg.inv(design.T @ design + np.diag([0] + [1 / 4] * 5)))


def test_multinomial_posterior():
    ours = js.infer(X, CLASSES, js.Multinomial(), js.GaussianPrior(scale=0.5, factor=[0, 1, 1]))
    chances = softmax(X @ ours.fit.coef + ours.fit.intercept, axis=1)
    information = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(a, a)) for p, a in zip(chances, A, strict=True))
    contrasts = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(4))
    close(ours.cov, contrasts @ np.linalg.pinv(information + np.diag([0, 0, 4, 4] * 3), 1e-12) @ contrasts.T)


# Terms, nesting and refusals


def test_drop1_keeps_terms_whole_and_respects_margins():
    ours = js.infer("y ~ a * g + b", FRAME)
    dropped, smaller = ours.drop1(), js.infer("y ~ a + g + b", FRAME)
    assert dict(zip(dropped.names, dropped.df, strict=True)) == {"b": 1, "a:g": 2}
    F = (
        sm.OLS.from_formula("y ~ a * g + b", FRAME)
        .fit()
        .compare_f_test(sm.OLS.from_formula("y ~ a + g + b", FRAME).fit())
    )
    close([dropped.to_frame().statistic["a:g"], js.compare(smaller, ours).statistic], [F[0]] * 2)


def test_nesting_is_judged_from_the_data():
    larger, truth = js.infer(X, Y), sm.OLS(Y, A).fit()
    equal_slopes = js.infer(X[:, 0] + X[:, 1] + 7, Y, offset=2 * X[:, 2])
    close(js.compare(equal_slopes, larger).statistic, truth.f_test(([[0, 1, -1, 0], [0, 0, 0, 1]], [0, 2])).fvalue)
    for smaller, words in [
        (js.infer(X[:, 0] ** 2, Y), "not nested.*column 0"),
        (js.infer(X[:, 0], Y, offset=WEIGHTS), "not nested.*offset"),
        (js.infer(X[1:, 0], Y[1:]), "same rows.*59 and 60"),
        (js.infer(X[::-1, 0], Y[::-1]), "same rows.*y"),
        (js.infer(X[:, 0], Y, weights=COUNTS), "same rows.*weights"),
        (js.infer(X[:, 0], Y, js.Gaussian(1.0)), "likelihood"),
        (js.infer(X[:, 0], Y, prior=js.GaussianPrior()), "prior"),
        (larger, "fewer parameters"),
        (larger.fit, "js.infer"),
    ]:
        with pytest.raises(js.InputError, match=words):
            js.compare(smaller, larger)
    with pytest.raises(js.InputError, match=r"not nested.*intercept"):
        js.compare(js.infer(X[:, 0], Y), js.infer(X, Y, intercept=False))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prior": js.LaplacePrior()}, "kink"),
        ({"cov": "hc4"}, "cov must be"),
        ({"weights": [0.25] * 4}, "weights.*weight_kind"),
        ({"weights": [0.25] * 4, "weight_kind": "frequency"}, "degrees of freedom.*weights"),
        ({"X": [0, 1], "y": [1, 3]}, "degrees of freedom"),
        ({"X": [0, 0, 0, 1], "cov": "hc3"}, "row 3 .* leverage 1"),
        ({"X": [0, 1e200, 2e200, 3e200]}, "Rescale"),
        ({"y": [1e200, 3e200, 2e200, 6e200]}, "Rescale"),
        ({"y": np.ones((4, 2))}, "one response"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(js.InputError, match=words):
        js.infer(**{"X": SMALL_X, "y": SMALL_Y} | arguments)


def test_refusals_of_a_result():
    with pytest.raises(js.NoSolutionError, match="'k'"):
        js.infer(FRAME[["a"]].assign(k=0.1), Y)
    ours = js.infer(X, Y)
    for call, words in [
        (lambda: ours.confint(95), "level"),
        (lambda: ours.test("z"), "'z'"),
        (lambda: ours.test([1, "x0"]), "twice"),
        (ours.odds_ratios, "logit"),
        (js.infer(X, Y, prior=js.GaussianPrior()).drop1, "prior"),
        (lambda: js.infer(X, LABELS, js.Binomial()).predict(X, interval="prediction"), "Gaussian"),
    ]:
        with pytest.raises(js.InputError, match=words):
            call()


# Results


def test_a_result_owns_its_data_and_survives_pickling():
    design, y, weights, offset = inputs = [X.copy(), LABELS.astype(float), COUNTS.astype(float), 0.1 * Y]
    ours = js.infer(design, y, js.Binomial(), weights=weights, offset=offset)
    before = ours.summary(), repr(ours.drop1())
    for array in inputs:
        array[:] = np.nan
    loaded = pickle.loads(pickle.dumps(ours))
    assert (loaded.summary(), repr(loaded.drop1())) == before == pickle.loads(pickle.dumps(before))


def test_tables():
    frame = FRAME[["a", "b"]].rename(columns={"a": "<b>a"})
    frame.iloc[:2, 0] = np.nan
    ours = js.infer(frame, Y, missing="drop")
    assert "2 rows dropped" in ours.summary()
    assert ours.summary().splitlines()[2].split() == ["Estimate", "Std.", "Error", "t", "value", "Pr(>|t|)"]
    assert list(ours.to_frame().index) == ["(intercept)", "<b>a", "b"]
    close(ours.to_frame(0.8)[["lower", "upper"]], sm.OLS(Y[2:], A[2:, :3]).fit().conf_int(0.2))
    for result in (ours, ours.summary(), ours.drop1()):
        assert "&lt;b&gt;a" in result._repr_html_()
        assert "<b>" not in result._repr_html_()
    assert "exact to rounding" in js.infer(X, X @ [1, 2, 3]).summary()
