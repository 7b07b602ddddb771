"""A script for DDP, with the habits of diffusers' examples. It does not mention fsdpc.

The first rank alone saves checkpoints through hooks, validates with averaged weights, and exports.
"""

import argparse
import os

import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from peft import (
    LoraConfig,
    get_peft_model_state_dict,
    inject_adapter_in_model,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--pretrained", required=True)
parser.add_argument("--output_dir", required=True)
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--lora", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(
    gradient_accumulation_steps=2, log_with="tensorboard", project_dir=args.output_dir
)
torch.manual_seed(0)
unet = UNet2DModel.from_pretrained(args.pretrained, subfolder="unet").train()
scheduler = DDPMScheduler(num_train_timesteps=20)
if args.lora:
    unet.requires_grad_(False)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_q", "to_v"]), unet)
else:
    twin = UNet2DModel.from_pretrained(args.pretrained, subfolder="unet")
    ema = EMAModel(twin.parameters(), 0.5, model_cls=UNet2DModel, model_config=twin.config)
    ema.to(accelerator.device)


def save_hook(models, weights, folder):
    if accelerator.is_main_process:
        for model in models:
            if args.lora:
                save_file(get_peft_model_state_dict(model), f"{folder}/lora.safetensors")
            else:
                ema.save_pretrained(f"{folder}/unet_ema")
                model.save_pretrained(f"{folder}/unet")
            weights.pop()


def load_hook(models, folder):
    model = models.pop()
    if args.lora:
        set_peft_model_state_dict(model, load_file(f"{folder}/lora.safetensors"))
        return
    ema.load_state_dict(EMAModel.from_pretrained(f"{folder}/unet_ema", UNet2DModel).state_dict())
    ema.to(accelerator.device)
    loaded = UNet2DModel.from_pretrained(folder, subfolder="unet")
    model.register_to_config(**loaded.config)
    model.load_state_dict(loaded.state_dict())


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)

# Each image has its own noise, and a step sees all of them, so that the ranks change no step.
images, noise = torch.randn(2, 12, 1, 8, 8, generator=torch.Generator().manual_seed(1))
data = TensorDataset(images, noise, torch.arange(12))
loader = DataLoader(data, 6 // accelerator.num_processes, shuffle=True)
trained = [each for each in unet.parameters() if each.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=1e-2, eps=1e-3)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
if accelerator.is_main_process:
    accelerator.init_trackers("logs")

first = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    first = int(args.resume_from_checkpoint.rpartition("-")[2])

for step in range(first + 1, 5):
    unet.train()
    for clean, added, times in loader:
        with accelerator.accumulate(unet):
            guess = unet(scheduler.add_noise(clean, added, times), times).sample
            loss = torch.nn.functional.mse_loss(guess, added)
            mean = accelerator.gather(loss.detach()[None]).mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    if not args.lora:
        ema.step(unet.parameters())
    accelerator.log({"train_loss": mean.item()}, step=step)
    if accelerator.is_main_process and step == 2:
        accelerator.save_state(os.path.join(args.output_dir, f"checkpoint-{step}"))
    if accelerator.is_main_process and step == 3:
        if not args.lora:
            ema.store(unet.parameters())
            ema.copy_to(unet.parameters())
        pipeline = DDPMPipeline(accelerator.unwrap_model(unet).eval(), scheduler)
        pipeline.set_progress_bar_config(disable=True)
        sample = pipeline(1, torch.Generator().manual_seed(2), 2, output_type="np").images
        save_file(
            {"sample": torch.tensor(sample).contiguous()}, f"{args.output_dir}/sample.safetensors"
        )
        if not args.lora:
            ema.restore(unet.parameters())

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    unet = accelerator.unwrap_model(unet)
    torch.save(unet.state_dict(), f"{args.output_dir}/last.pt")
    if not args.lora:
        ema.copy_to(unet.parameters())
        DDPMPipeline(unet, scheduler).save_pretrained(args.output_dir)
accelerator.end_training()
