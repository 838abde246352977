"""Real diffusers pipeline classes, on tiny randomly initialised parts."""

import functools
import string

import diffusers as d
import torch
import transformers

SD_CONFIG = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
}
CROSS_ATTENTION_UNET = {
    "block_out_channels": (8, 8),
    "layers_per_block": 1,
    "sample_size": 8,
    "norm_num_groups": 2,
    "attention_head_dim": 2,
    "cross_attention_dim": 8,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}


def embeds(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def builder(build):
    @functools.wraps(build)
    def seeded():
        torch.manual_seed(0)
        pipe = build()
        for part in pipe.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return seeded


def vae(**options):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return d.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks, **options)


def no_text(count):
    suffixes = ["", "_2", "_3"][:count]
    return {
        f"{part}{suffix}": None for part in ("text_encoder", "tokenizer") for suffix in suffixes
    }


@builder
def ddpm():
    unet = d.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    return d.DDPMPipeline(unet, d.DDPMScheduler(prediction_type="v_prediction"))


@builder
def dit():
    transformer = d.DiTTransformer2DModel(
        sample_size=8, num_layers=1, attention_head_dim=4, num_attention_heads=2, out_channels=8
    )
    return d.DiTPipeline(
        transformer, vae(), d.DDIMScheduler(clip_sample=False), {0: "tench", 1: "goldfish"}
    )


@builder
def stable_diffusion():
    tokens = [*string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase)]
    vocab = {token: i for i, token in enumerate(["<|startoftext|>", "<|endoftext|>", *tokens])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=16)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocab), bos_token_id=0, eos_token_id=1, **sizes
    )
    return d.StableDiffusionPipeline(
        vae(),
        transformers.CLIPTextModel(config),
        tokenizer,
        d.UNet2DConditionModel(**CROSS_ATTENTION_UNET),
        d.PNDMScheduler(**SD_CONFIG, skip_prk_steps=True),
        None,
        None,
        requires_safety_checker=False,
    )


@builder
def sdxl():
    unet = d.UNet2DConditionModel(
        **CROSS_ATTENTION_UNET,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
    )
    scheduler = d.EulerDiscreteScheduler(**SD_CONFIG)
    return d.StableDiffusionXLPipeline(vae=vae(), unet=unet, scheduler=scheduler, **no_text(2))


@builder
def sd3():
    transformer = d.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=4,
        num_attention_heads=2,
        caption_projection_dim=8,
        joint_attention_dim=8,
        pooled_projection_dim=8,
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return d.StableDiffusion3Pipeline(transformer, scheduler, vae(shift_factor=0.0), **no_text(3))


@builder
def flux():
    transformer = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return d.FluxPipeline(scheduler, vae(shift_factor=0.0), transformer=transformer, **no_text(2))


@builder
def wan():
    transformer = d.WanTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=12,
        text_dim=8,
        freq_dim=8,
        ffn_dim=8,
        num_layers=1,
    )
    autoencoder = d.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = d.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return d.WanPipeline(
        vae=autoencoder, scheduler=scheduler, transformer=transformer, **no_text(1)
    )


@builder
def ltx():
    transformer = d.LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=1,
        attention_head_dim=12,
        cross_attention_dim=12,
        num_layers=1,
        caption_channels=8,
    )
    blocks = {
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "spatio_temporal_scaling": (True, True, False, False),
    }
    decoder = {f"decoder_{name}": value for name, value in blocks.items()}
    autoencoder = d.AutoencoderKLLTXVideo(latent_channels=8, patch_size=2, **blocks, **decoder)
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    return d.LTXPipeline(scheduler, autoencoder, transformer=transformer, **no_text(1))


POOLED = {"prompt_embeds": embeds(1, 3, 8), "pooled_prompt_embeds": embeds(1, 8)}
NEGATIVE = {f"negative_{name}": -value for name, value in POOLED.items()}
MASKED = {"prompt_embeds": embeds(1, 3, 8), "prompt_attention_mask": torch.ones(1, 3)}
LATENT = {"output_type": "latent"}
# For each builder, the arguments that differ by sample, and the others.
CASES = {
    ddpm: ({}, {"output_type": "np"}),
    dit: ({"class_labels": [1]}, {"output_type": "np"}),
    stable_diffusion: ({"prompt": ["a cat"]}, LATENT),
    sdxl: (POOLED | NEGATIVE, LATENT),
    sd3: (POOLED | NEGATIVE, LATENT),
    flux: (POOLED, {"height": 16, "width": 24, **LATENT}),
    ltx: (MASKED, {"height": 32, "width": 64, "num_frames": 13, "guidance_scale": 1, **LATENT}),
    wan: (
        {"prompt_embeds": embeds(1, 3, 8), "negative_prompt_embeds": embeds(1, 4, 8)},
        {"height": 16, "width": 32, "num_frames": 5, **LATENT},
    ),
}


def call(pipe, build, scheduler=None, seed=0, **options):
    if scheduler is not None:
        pipe.scheduler = scheduler
    cond, arguments = CASES[build]
    generator = torch.Generator().manual_seed(seed)
    return torch.as_tensor(pipe(**cond | arguments | options, generator=generator)[0])
