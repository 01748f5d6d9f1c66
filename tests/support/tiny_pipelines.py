"""Tiny random diffusion pipelines and picture scorers, built offline and saved in the hub's file layouts."""

import json
import shutil
from contextlib import contextmanager

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

# The one-step schedule of SDXL-Turbo.
SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
TEXT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VAE = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
UNET = {
    "sample_size": 16,
    "block_out_channels": (8, 8, 16),
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "layers_per_block": 2,
}


@contextmanager
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def tokenizer(**settings):
    """One token a letter. The end token has the highest id, which is where CLIP pools."""
    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77, **settings)


def _text(settings):
    count = len(tokenizer())
    return {"vocab_size": count, "bos_token_id": count - 2, "eos_token_id": count - 1} | settings


def _vae(settings):
    blocks = len(settings["block_out_channels"])
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * blocks, up_block_types=("UpDecoderBlock2D",) * blocks, **settings
    )


def _conditional_unet(settings, gain):
    """At the usual initial scale the skips drown the deep layers, and an edit there barely shows."""
    unet = diffusers.UNet2DConditionModel(**settings).eval()
    for weight in unet.parameters():
        weight.data *= gain if weight.ndim > 1 else 1
    return unet


def sdxl(unet=UNET, vae=VAE, text=TEXT, text_2=TEXT, gain=2):
    """Wired as SDXL-Turbo is. `down_blocks.2.attentions.1` has a grid of an eighth of the picture's side."""
    pooled, time_width = text_2["hidden_size"], unet.get("addition_time_embed_dim", 4)
    wiring = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "use_linear_projection": True,
        "cross_attention_dim": text["hidden_size"] + pooled,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": time_width,
        "projection_class_embeddings_input_dim": 6 * time_width + pooled,
    }
    with torch.device("cpu"):
        scheduler = diffusers.EulerAncestralDiscreteScheduler(**SCHEDULE, timestep_spacing="trailing")
    with _seeded():
        return diffusers.StableDiffusionXLPipeline(
            unet=_conditional_unet(wiring | unet, gain),
            vae=_vae({"scaling_factor": 0.13025} | vae).eval(),
            text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**_text(text))).eval(),
            text_encoder_2=transformers.CLIPTextModelWithProjection(
                transformers.CLIPTextConfig(**_text(text_2), projection_dim=pooled)
            ).eval(),
            tokenizer=tokenizer(),
            tokenizer_2=tokenizer(pad_token="!"),
            scheduler=scheduler,
            add_watermarker=False,
        )


def stable_diffusion(**unet):
    wiring = {
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": TEXT["hidden_size"],
    }
    with _seeded():
        return diffusers.StableDiffusionPipeline(
            unet=_conditional_unet(UNET | wiring | unet, gain=2),
            vae=_vae(VAE).eval(),
            text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**_text(TEXT))).eval(),
            tokenizer=tokenizer(),
            scheduler=diffusers.PNDMScheduler(**SCHEDULE, skip_prk_steps=True),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )


def ddpm(**unet):
    wiring = {
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "attention_head_dim": None,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    with _seeded():
        model = diffusers.UNet2DModel(**UNET | wiring | unet).eval()
    return diffusers.DDPMPipeline(model, diffusers.DDPMScheduler())


def save_half(pipeline, folder):
    """Only `*.fp16.safetensors`, as the mouth study downloads them."""
    pipeline.to(dtype=torch.float16, silence_dtype_warnings=True).save_pretrained(folder, variant="fp16")
    return folder


def save_flat(pipeline, folder):
    """With no folder for each part, as google/ddpm-cifar10-32 is."""
    pipeline.save_pretrained(folder)
    for part in ("unet", "scheduler"):
        shutil.copytree(folder / part, folder, dirs_exist_ok=True)
        shutil.rmtree(folder / part)
    return folder


def save_clip(folder, text=TEXT, vision=TEXT | {"image_size": 14, "patch_size": 7}, projection=16):
    config = transformers.CLIPConfig(text_config=_text(text), vision_config=vision, projection_dim=projection)
    with _seeded():
        transformers.CLIPModel(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    side = vision["image_size"]
    # The older spelling of the settings, which most CLIP repositories have.
    processor = {"feature_extractor_type": "CLIPFeatureExtractor", "size": side, "crop_size": side, "resample": 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def save_classifier(folder, labels=("ship, boat", "bird", "crane", "crane, hoist")):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", id2label=dict(enumerate(labels))
    )
    with _seeded():
        transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 28, "crop_pct": 0.875, "resample": 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
