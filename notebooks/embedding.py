# %% [markdown]
# # A ridge head inside a network
#
# A network's last layer is a linear model, so there is no need to learn it by gradient steps: solve it exactly in the
# forward pass, and let the gradient flow through the solution. The layers below are then trained for the features
# that make the *fitted* model predict best, and `lam` is one more parameter to learn.
#
# The data are the 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, by way of the UCI
# repository). Everything is in float32.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxshrink as js

pixels, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(digits))
X, Y = jnp.asarray(pixels[order] / 16, jnp.float32), jax.nn.one_hot(digits[order], 10)
train, test = (X[:1200], Y[:1200]), (X[1200:], Y[1200:])

# %% [markdown]
# The network maps 64 pixels to 24 features, and ridge maps those to the ten class indicators. The head is fitted on
# one set of rows and judged on another: judged on its own rows, the best `lam` would always be 0. A ReLU unit that
# never fires is a constant column, which gets coefficient 0 and does not spoil the gradient.


# %%
def features(params, X):
    return jax.nn.relu(jax.nn.relu(X @ params["first"] + params["bias"]) @ params["second"])


def loss(params, fitting, judging):
    head = js.fit(features(params, fitting[0]), fitting[1], prior=js.GaussianPrior(), lam=jnp.exp(params["log_lam"]))
    predicted = head.predict(features(params, judging[0]))
    accuracy = jnp.mean(predicted.argmax(1) == judging[1].argmax(1))
    return jnp.mean(jnp.sum((predicted - judging[1]) ** 2, axis=1)), accuracy


keys = jax.random.split(jax.random.key(0), 3)
params = {
    "first": jax.random.normal(keys[0], (64, 64)) / 8,
    "bias": jnp.zeros(64),
    "second": jax.random.normal(keys[1], (64, 24)) / 8,
    "log_lam": jnp.zeros(()),
}

# %% [markdown]
# Each step splits a random batch in two. `jax.grad` differentiates the head implicitly, from its optimality
# conditions, so swapping in `js.LaplacePrior()` for a sparse head changes nothing else.

# %%
optimizer = optax.adam(0.01)


@jax.jit
def step(params, state, key):
    halves = jax.random.permutation(key, 1200)[:512].reshape(2, -1)
    gradient, _ = jax.grad(loss, has_aux=True)(params, *((train[0][rows], train[1][rows]) for rows in halves))
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state


state, evaluate, history = optimizer.init(params), jax.jit(loss), {}
for count, key in enumerate(jax.random.split(keys[2], 301)):
    if count % 20 == 0:
        history[count] = [float(value) for value in evaluate(params, train, test)]
    params, state = step(params, state, key)

losses, accuracies = np.transpose(list(history.values()))
print(f"held-out loss {losses[0]:.3f} to {losses[-1]:.3f}, accuracy {accuracies[0]:.1%} to {accuracies[-1]:.1%}")
assert losses[-1] < losses[0] / 2

# %% [markdown]
# The 597 test images played no part in training, and their loss falls as the features improve.

# %%
figure, ax = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
ax.plot(list(history), losses, marker="o")
ax.set(xlabel="training step", ylabel="held-out squared error", ylim=(0, None), title="Digits, with a ridge head")
Path("build").mkdir(exist_ok=True)
figure.savefig("build/embedding.png", dpi=110)
