"""Draws the README's picture. Run it as `python docs/images/make.py`."""

import dataclasses
import io
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import torusplan as tp
from torusplan.models import transformer

config = dataclasses.replace(
    transformer.LLAMA3_70B, length=512, scan=True, checkpoint=True, query_block=256
)
mesh = tp.DeviceMesh((16, 4), ("data", "model"), machine="tpu-v5p:4x4x4")
step, (state, batch) = transformer.train_step(config), transformer.shapes(config)
plan = tp.plan_sharding(step, state, batch, mesh=mesh, donate_argnums=0)

figure = Figure(figsize=(11, 4.4), layout="constrained")
figure.suptitle(
    f"Training Llama-3 70B on {config.batch_size} sequences of {config.length:,} tokens"
)
left, right = figure.subplots(1, 2, width_ratios=(1.1, 1), gridspec_kw={"wspace": 0.06})
tp.plots.time_breakdown(plan, ax=left)
tp.plots.link_traffic(plan, ax=right)

drawn = io.BytesIO()
figure.savefig(drawn, dpi=130)
Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
    Path(__file__).with_name("plan.png")
)
