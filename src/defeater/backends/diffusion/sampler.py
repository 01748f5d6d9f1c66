"""From prompts and seeds to pictures, operation for operation as the stock pipelines go."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from defeater.backends.diffusion.memo import Memo, split_rows
from defeater.backends.runtime.devices import sent
from defeater.errors import InputError
from defeater.study.diffusion import DiffusionSpec

# Given a step's number and the UNet call that is due, returns the prediction. Hooks and short cuts enter here.
Around = Callable[[int, Callable[[], Tensor]], Tensor]


class Cell(NamedTuple):
    """All that an unsteered picture depends on."""

    prompt: str
    seed: int


class Sampler:
    def __init__(self, spec: DiffusionSpec, pipeline: Any, memo: Memo) -> None:
        self.spec, self.pipeline, self._memo = spec, pipeline, memo
        self.unet, self.vae = pipeline.unet, getattr(pipeline, "vae", None)
        self.device, self.dtype = self.unet.device, getattr(torch, spec.dtype)
        self._is_xl = hasattr(pipeline, "text_encoder_2")
        self._refuse_what_cannot_apply()
        # With guidance the UNet sees every picture twice: all the unprompted copies, then all the prompted ones.
        self.copies = 2 if spec.guidance > 1 and self.unet.config.get("time_cond_proj_dim") is None else 1
        self.size, self.grid = self._sizes()
        try:
            pipeline.scheduler.set_timesteps(spec.steps)
        except ValueError as error:
            cause = f"{type(pipeline.scheduler).__name__} cannot make {spec.steps} steps ({error})"
            raise InputError(
                cause, "Choose another number of steps, or another scheduler.", field="model.steps"
            ) from error
        self.steps = len(pipeline.scheduler.timesteps)  # UNet calls: more than declared under some schedulers
        self.decoder_dtype = None
        if self.vae is not None:
            upcast = self._is_xl and spec.dtype == "float16" and self.vae.config.force_upcast
            self.decoder_dtype = spec.decoder_dtype or ("float32" if upcast else spec.dtype)
            torch.nn.Module.to(self.vae, getattr(torch, self.decoder_dtype))

    def denoise(self, cells: Sequence[Cell], around: Around) -> Tensor:
        """The final latents. A row is all NaN if any step made it non-finite, even one that the scheduler clipped."""
        scheduler, conditions = self.pipeline.scheduler, self._conditions([cell.prompt for cell in cells])
        scheduler.set_timesteps(self.spec.steps)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
        generators = [self._generator(cell) for cell in cells]
        noisy = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        shape = len(cells), self.unet.config.in_channels, *self.grid
        latents = randn_tensor(shape, generators, self.device, self.dtype) * scheduler.init_noise_sigma
        sound = _finite(latents)
        for step, time in enumerate(scheduler.timesteps):
            given = scheduler.scale_model_input(torch.cat([latents] * self.copies), time)
            prediction = around(step, partial(self._predict, given, time, conditions))
            if self.copies == 2:
                unprompted, prompted = prediction.chunk(2)
                prediction = unprompted + self.spec.guidance * (prompted - unprompted)
            latents = scheduler.step(prediction, time, latents, **noisy, return_dict=False)[0]
            sound = sound & _finite(prediction) & _finite(latents)
        return latents.where(sound, torch.nan)

    def decode(self, latents: Tensor, decoder: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`[row, 3, y, x]`: levels from 0 to 255, not yet rounded. All NaN for a picture with a non-finite value."""
        raw = latents
        if self.vae is not None:
            config, scaled = self.vae.config, latents.to(getattr(torch, str(self.decoder_dtype)))
            if self._is_xl and config.get("latents_mean") is not None and config.get("latents_std") is not None:
                mean, spread = scaled.new_tensor([config.latents_mean, config.latents_std])[:, :, None, None]
                scaled = scaled * spread / config.scaling_factor + mean
            else:
                scaled = scaled / config.scaling_factor
            raw = decoder(scaled) if decoder else self.vae.decode(scaled, return_dict=False)[0]
        # Checked first: the clamp turns infinity into white, and a cast to 8 bits turns NaN into black.
        levels = (raw / 2 + 0.5).clamp(0, 1).float() * 255
        return levels.where(_finite(raw) & _finite(latents), torch.nan).expand(-1, 3, -1, -1)

    def encode(self, prompts: Sequence[str]) -> list[list[Tensor | None]]:
        """By prompt, what the pipeline's `encode_prompt` gives: token states, and for SDXL pooled ones, in pairs."""

        def compute(new: list[str]) -> list[list[Tensor | None]]:
            negative = self.spec.negative_prompt and [self.spec.negative_prompt] * len(new)
            with torch.no_grad():
                parts = self.pipeline.encode_prompt(
                    prompt=new,
                    device=self.device,
                    num_images_per_prompt=1,
                    do_classifier_free_guidance=self.copies == 2,
                    negative_prompt=negative,
                )
            columns = [[None] * len(new) if part is None else split_rows(part) for part in parts]
            return [list(row) for row in zip(*columns, strict=True)]

        return [] if self.vae is None else self._memo.fetch("text", prompts, compute)

    def rehearse(self) -> None:
        """One UNet call, for hooks to see the shapes. It needs none of the declared noise, so any device will do."""
        given = torch.zeros(self.copies, self.unet.config.in_channels, *self.grid, device=self.device, dtype=self.dtype)
        with torch.no_grad():
            self._predict(given, self.pipeline.scheduler.timesteps[0], self._conditions([""]))

    def _predict(self, given: Tensor, time: Tensor, conditions: dict[str, Any]) -> Tensor:
        return self.unet(given, sent(time, self.device), **conditions, return_dict=False)[0]

    def _conditions(self, prompts: list[str]) -> dict[str, Any]:
        if not (encoded := self.encode(prompts)):
            return {}

        def stacked(prompted: int) -> Tensor:
            columns = (prompted + 1, prompted)[-self.copies :]
            return torch.stack([row[column] for column in columns for row in encoded])  # type: ignore[misc]

        conditions: dict[str, Any] = {"encoder_hidden_states": stacked(0)}
        if self._is_xl:
            pooled = stacked(2)
            frame = sent([*self.size, 0, 0, *self.size], self.device, self.dtype).repeat(len(pooled), 1)
            conditions["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": frame}
        if (width := self.unet.config.time_cond_proj_dim) is not None:
            guidance = torch.tensor(self.spec.guidance - 1).repeat(len(prompts))
            embedded = self.pipeline.get_guidance_scale_embedding(guidance, embedding_dim=width)
            conditions["timestep_cond"] = embedded.to(self.device, self.dtype)
        return conditions

    def _generator(self, cell: Cell) -> torch.Generator:
        if self.spec.generator == "cuda" and self.device.type != "cuda":
            raise InputError(
                "the study draws its noise on CUDA, but the model is not running on a CUDA device",
                'Run it on a GPU, or declare generator = "cpu", which gives other noise and so another study.',
                field="model.generator",
            )
        device = self.device if self.spec.generator == "cuda" else "cpu"
        return torch.Generator(device).manual_seed(cell.seed if self.spec.shared_noise else own_seed(cell))

    def _sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        scale, side = getattr(self.pipeline, "vae_scale_factor", 1), self.unet.config.sample_size
        rows, columns = (side, side) if isinstance(side, int) else side
        height, width = self.spec.height or rows * scale, self.spec.width or columns * scale
        unit = scale if self.vae is not None else 2 ** (len(self.unet.down_blocks) - 1)
        if height % unit or width % unit:
            raise InputError(
                f"this model cannot make pictures of {height} x {width}",
                f"Give a height and a width that are multiples of {unit}.",
                field="model.height",
            )
        return (height, width), (height // scale, width // scale)

    def _refuse_what_cannot_apply(self) -> None:
        spec, config = self.spec, self.unet.config
        if config.in_channels != config.out_channels or (self.vae is None and config.out_channels not in (1, 3)):
            raise InputError(
                f"this UNet takes {config.in_channels} channels and gives {config.out_channels}",
                "Name a pipeline that makes pictures from noise, with or without a prompt.",
                field="model.source",
            )
        if self.vae is not None:
            return
        for key, given, why in (
            ("shared_noise", spec.shared_noise, "items with the same noise would be the same picture"),
            ("guidance", spec.guidance > 1, "it has nothing to be guided by"),
            ("decoder_dtype", spec.decoder_dtype, "it has no decoder"),
        ):
            if given:
                raise InputError(f"this model takes no prompt, so {why}", f"Remove `{key}`.", field=f"model.{key}")


def own_seed(cell: Cell) -> int:
    """The generator's seed where noise is not shared. It comes from the prompt, so reordering items moves nothing."""
    return int.from_bytes(hashlib.sha256(f"{cell.seed}:{cell.prompt}".encode()).digest()[:7])


def _finite(batch: Tensor) -> Tensor:
    return batch.isfinite().all(dim=(1, 2, 3), keepdim=True)
