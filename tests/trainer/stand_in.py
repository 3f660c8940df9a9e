"""A stand-in for a user's trainer, whose loss follows a known law. Words such as every=500 set its habits."""

import json
import sys
import time
from pathlib import Path

width, steps, out, *more = sys.argv[1:]
habits = dict(word.split("=", 1) for word in more)
asked, out, params = int(steps), Path(out), 30 * int(width) ** 2
steps = round(float(habits.get("share", 1)) * asked) if asked > 40 else asked
steps = int(habits.get("always", steps))
every, logging, unit = (
    int(habits.get(name, usual)) for name, usual in (("every", 0), ("log", 10), ("unit", 1))
)
with Path("calls").open("a") as file:
    print(out.name, asked, file=file)


def tokens(step):
    return step * 768 * (int(habits.get("ramp", 1)) if asked > 40 else 1)


def loss(step):
    return 1.8 + float(habits.get("plus", 0)) + 400 / params**0.34 + 1400 / tokens(step) ** 0.37


def state(step):
    (out / "result.json").write_text(
        habits.get("result", "")
        if asked > 40 and "result" in habits
        else json.dumps(
            {"loss": loss(step), "params": params} | ({"tokens": tokens(step)} if "tokens" in habits else {})
        )
    )


print(f"number of parameters: {params}")
for step in range(1, steps + 1):
    counts = f" tokens: {tokens(step)} tflops: {120 + step % 7}" if "tokens" in habits else ""
    if logging and step % logging == 0:
        broken = "nan" in habits and step > 40 and step > steps - 30
        print(f"step: {step * unit} loss: {float('nan') if broken else loss(step) + 0.1:.5f}{counts}")
        time.sleep(float(habits.get("pause", 0)))
    is_due = step % every == 0 if every else step == steps
    if is_due or (step == 1 and "first" in habits):
        if "quiet" not in habits:
            print(f"validate step: {step * unit} loss: {loss(step)!r}")
        if "json" in habits or "result" in habits:
            state(step)
    if "crash" in habits and step == steps // 2 > 20 and not Path("mended").exists():
        sys.exit(1)
    if "crash" in habits and step == 30 and Path("mended").exists():
        break
