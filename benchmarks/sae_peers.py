"""eai-sparsify's and SAELens's own trainers, set up for speed. Each returns functions that reconstruct."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from defeater.study.sae import Recipe

Rebuild = Callable[[Tensor], Tensor]


def sparsify(model, hookpoint: str, rows: Sequence[dict], recipes: Sequence[Recipe], rate: float) -> list[Rebuild]:
    """One step for each `batch` tokens of `rows`, with all the seeds fed by one pass."""
    recipe = recipes[0]
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        from sparsify import SaeConfig, TrainConfig, Trainer

        config = TrainConfig(
            SaeConfig(num_latents=recipe.width, k=recipe.k),
            batch_size=recipe.batch // recipe.context,
            optimizer="adam",
            lr=rate,
            lr_warmup_steps=recipe.steps // 20,
            hookpoints=[hookpoint],
            init_seeds=[one.seed for one in recipes],
            log_to_wandb=False,
            save_every=10**9,
            save_dir=folder,
        )
        trainer = Trainer(config, rows, model)
        trainer.fit()
    torch.set_float32_matmul_precision("highest")  # which it lowers for the whole process
    return [lambda x, sae=sae: sae(x).sae_out for sae in trainer.saes.values()]


def saelens(batches: Iterator[Tensor], first: Tensor, recipes: Sequence[Recipe], rate: float) -> list[Rebuild]:
    """Its trainer's steps on shared batches, spared its activation store. `first` sets the mean and the scale."""
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.topk_sae import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.training.sae_trainer import SAETrainer

    device, mean, scale, trainers = str(first.device), first.mean(0), first.var(0).mean().sqrt(), []
    for recipe in recipes:
        torch.manual_seed(recipe.seed)
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=len(mean), d_sae=recipe.width, k=recipe.k, device=device))
        config = SAETrainerConfig(
            total_training_samples=recipe.steps * recipe.batch,
            train_batch_size_samples=recipe.batch,
            lr=rate,
            lr_end=rate / 10,
            lr_warm_up_steps=recipe.steps // 20,
            lr_decay_steps=recipe.steps * 3 // 10,
            device=device,
            autocast=first.is_cuda,
            dead_feature_window=10**9,
        )
        trainers.append(SAETrainer(config, sae, iter(())))
    for batch in batches:
        batch = (batch - mean) / scale
        for trainer in trainers:
            trainer.step(batch)
            trainer.n_training_steps += 1
    with tempfile.TemporaryDirectory() as folder:
        for number, trainer in enumerate(trainers):
            trainer.sae.save_inference_model(f"{folder}/{number}")
    return [lambda x, sae=trainer.sae: sae((x - mean) / scale) * scale + mean for trainer in trainers]
