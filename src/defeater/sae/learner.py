"""One SAE in training. Its future depends on nothing but `state()` and the batches that it is given."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.kernels import DenseCode, SparseCode
from defeater.sae.replay import Replay
from defeater.study.sae import Recipe

_WEIGHTS = ("encoder", "encoder_bias", "directions", "decoder_bias")
_WARM_UP, _DECAY, _REVIVING = 0.05, 0.3, 0.75  # shares of the steps
_THRESHOLD_RATE = 0.1
_MISSED_FIRINGS = 200  # a latent is dead once an average one would have fired this often


class Learner:
    """Adam on the squared error, with unit decoder rows and gradients written out by hand.

    It learns in units where the activations have mean 0 and mean squared norm 1, and folds those into the weights.
    """

    def __init__(self, recipe: Recipe, state: dict[str, Tensor]) -> None:
        self.recipe = recipe
        self.steps_done = int(state["steps_done"])
        self._state, self._replay = state, Replay()
        self._rate = torch.zeros((), dtype=torch.float64)
        self.move(state["encoder"].device)
        rare = _MISSED_FIRINGS * recipe.width // (recipe.k * recipe.batch)
        self._patience = max(10, rare, recipe.steps // 20)

    @classmethod
    def start(cls, recipe: Recipe, sample: Tensor) -> "Learner":
        """Directions start at rows of `sample` plus noise, so that few latents are dead from the outset."""
        generator = torch.Generator(sample.device).manual_seed(recipe.seed)
        mean = sample.mean(0)
        scale = (sample - mean).square().sum(1).mean().sqrt()
        rows = torch.randint(len(sample), (recipe.width,), generator=generator, device=sample.device)
        noise = torch.randn(recipe.width, len(mean), generator=generator, device=sample.device)
        directions = normalize(normalize(sample[rows] - mean) + normalize(noise))

        # Similar directions fire together and overshoot, so the encoder starts shrunk to the best fit.
        x = (sample[:: max(1, len(sample) // 128)] - mean) / scale
        values, latents = (x @ directions.T).topk(recipe.k)
        rebuilt = torch.nn.functional.embedding_bag(latents, directions, mode="sum", per_sample_weights=values.relu())
        shrink = (rebuilt * x).sum() / rebuilt.square().sum().clamp(min=1e-12)
        state = {
            "encoder": directions * shrink,
            "encoder_bias": mean.new_zeros(recipe.width),
            "directions": directions,
            "decoder_bias": torch.zeros_like(mean),
        }
        state |= {f"{name}.{moment}": torch.zeros_like(state[name]) for name in _WEIGHTS for moment in (1, 2)}
        state |= {
            "mean": mean,
            "scale": scale,
            "threshold": mean.new_zeros(()),
            "steps_done": mean.new_zeros(()).long(),
        }
        return cls(recipe, state | {"last_fired": torch.zeros_like(rows)})

    def state(self) -> dict[str, Tensor]:
        return self._state

    def move(self, device: torch.device) -> None:
        self._state = {name: tensor.to(device) for name, tensor in self._state.items()}
        if self._rate.device != device:
            self._rate = self._rate.to(device, torch.float32)

    def step(self, batch: Tensor) -> None:
        recipe, left = self.recipe, 1 - self.steps_done / self.recipe.steps
        self.steps_done += 1
        self._rate.fill_(recipe.learning_rate * min(1, self.steps_done / recipe.steps / _WARM_UP, left / _DECAY))
        error = self._replay(self._learn, batch)
        if self.steps_done % self._patience == 0 and self.steps_done <= _REVIVING * recipe.steps:
            self._revive(error)

    def _learn(self, batch: Tensor) -> Tensor:
        state = self._state
        error, gradients, code = self.gradients((batch - state["mean"]).div_(state["scale"]))
        steps = state["steps_done"].add_(1)
        self._descend(gradients)
        state["directions"].div_(state["directions"].norm(dim=1, keepdim=True))
        state["last_fired"].scatter_reduce_(0, code.latents, (code.values > 0) * steps, "amax")
        if self.recipe.architecture == "batchtopk":
            state["threshold"].lerp_(code.cut_off(), steps.reciprocal().clamp(min=_THRESHOLD_RATE))
        return error

    def gradients(self, x: Tensor) -> tuple[Tensor, list[Tensor], SparseCode | DenseCode]:
        """The error, and the gradient of half its summed square for each weight. Directions may only turn."""
        kind: type[SparseCode | DenseCode] = SparseCode if x.is_cpu else DenseCode
        state, recipe, operand = self._state, self.recipe, kind.operand
        inputs, directions = operand(x), operand(state["directions"])
        code = kind(inputs, state["encoder"], state["encoder_bias"], recipe.k, recipe.architecture == "batchtopk")
        error = code.decode(directions).add_(state["decoder_bias"]).sub_(x)
        errors = operand(error)
        pulls = code.dots(errors, directions) * (code.values > 0)
        along = code.totals(code.values * pulls)  # each direction's product with its own gradient
        turn = code.collect(code.values, errors).addcmul_(state["directions"], along[:, None], value=-1)
        return error, [code.collect(pulls, inputs), code.totals(pulls), turn, error.sum(0)], code

    def _descend(self, gradients: list[Tensor]) -> None:
        state = self._state
        # The kernel behind torch.optim.Adam(fused=True), which would hold the state in a form of its own.
        torch._fused_adam_(
            [state[name] for name in _WEIGHTS],
            gradients,
            [state[f"{name}.1"] for name in _WEIGHTS],
            [state[f"{name}.2"] for name in _WEIGHTS],
            [],
            [state["steps_done"].float()] * len(_WEIGHTS),
            lr=self._rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def _revive(self, error: Tensor) -> None:
        """Point dead latents at what the dictionary misses in the rows that it rebuilds worst."""
        state = self._state
        dead = (state["last_fired"] <= self.steps_done - self._patience).nonzero()[: len(error), 0]
        missed = normalize(-error[error.norm(dim=1).topk(len(dead)).indices])
        dead, missed = dead[missed.any(1)], missed[missed.any(1)]
        state["directions"][dead] = missed
        state["encoder"][dead] = missed
        state["encoder_bias"][dead] = 0
        for name in ("encoder", "encoder_bias", "directions"):
            state[f"{name}.1"][dead] = 0
            state[f"{name}.2"][dead] = state[f"{name}.2"].mean()  # zero would make the next step huge

    def dead_share(self) -> float:
        return float((self._state["last_fired"] <= self.steps_done * 9 // 10).float().mean())

    def dictionary(self, conventions: Conventions) -> Dictionary:
        """The SAE in the units of the raw activations. A BatchTopK one takes its running threshold."""
        state, scale = self._state, self._state["scale"]
        bias = scale * (state["encoder_bias"] + state["encoder"] @ state["decoder_bias"])
        tensors = state["encoder"], bias, state["directions"], state["mean"] + scale * state["decoder_bias"]
        if self.recipe.architecture == "topk":
            return Dictionary(*tensors, replace(conventions, activation="topk", k=self.recipe.k))
        threshold = (scale * state["threshold"]).expand_as(bias)
        return Dictionary(*tensors, replace(conventions, activation="jumprelu", k=None), threshold)
