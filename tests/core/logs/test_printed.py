"""Printed lines, in the layouts of well-known trainers and in none. The numbers are invented."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isoflop.core import InputError, read_runs
from isoflop.core.logs.files import read_log
from isoflop.core.logs.printed import read_printed
from isoflop.core.raw.headers import Hints

STEPS = (250, 500, 750, 1000)
HELD_OUT, TRAINING = (4.5, 3.875, 3.625, 3.5), (4.25, 3.75, 3.375, 3.25)
LAYOUTS = {
    "nanoGPT": (
        "tokens per iteration will be: 16,384\nnumber of parameters: 10.65M\n"
        "num decayed parameter tensors: 26, with 10,740,096 parameters\n"
        "num non-decayed parameter tensors: 13, with 4,992 parameters\n",
        "step {step}: train loss 9.9999, val loss {val:.4f}\nsaving checkpoint to out\n"
        "iter {step}: loss {train:.4f}, time 2345.12ms, mfu 12.34%\n",
    ),
    "modded-nanogpt": (
        "import torch\nval_loss = 0\nfor step in range(1001):\n"
        "    if step == 10:\n        val_loss = 0.0\n====\n",
        "step:{step}/1000 train_loss:{train} train_time:{step}00ms step_avg:nanms\n"
        "step:{step}/1000 val_loss:{val} train_time:{step}00ms step_avg:141.27ms\n",
    ),
    "llm.c": (
        "| num_parameters        | 10650000     |\n| val_loss_every | 250 |\nval loss 11.006\n",
        "step {step:4}/1000 | loss {train:.6f} (+nanz)| norm 0.7 (-1.20z)| lr 6.00e-04 | 30.45 ms | "
        "39.4% bf16 MFU | 205476 tok/s\nval loss {val:.6f}\n",
    ),
    "llm.c's main.log": ("", "s:{step} trl:{train:.4f} lr:0.000306 norm:0.29\ns:{step} tel:{val:.4f}\n"),
    "Megatron": (
        "  loss_scale ........ 1.5\n  train_iters ........ 1000\n > number of parameters on "
        "(tensor, pipeline) model parallel rank (0, 0): 999999\n",
        " [2027-01-02 10:11:12] iteration {step:8}/    1000 | consumed samples: {step:9}0 | elapsed time per "
        "iteration (ms): 139.4 | learning rate: 1.507E-05 | global batch size: 10 | lm loss: {train:.6E} | "
        "loss scale: 1.0 | number of nan iterations:   0 |\nEvaluating iter 1/10\n"
        " validation loss at iteration {step} | lm loss value: {val:.6E} | lm loss PPL: {ppl:.6E} |\n",
    ),
    "colours and a logger": (
        "[rank0]:2027-01-02 10:11:12,345 - root - INFO - \x1b[34mModel "
        "\x1b[31msize: 10,650,000 total parameters\n",
        "[rank0]:2027-01-02 10:11:12,345 - test_run.py:12 - \x1b[31mstep: {step}  \x1b[32mloss: {train}\n"
        "[rank0]:2027-01-02 10:11:12,345 - INFO - \x1b[33mvalidate step: {step}  \x1b[32mloss: {val}\n",
    ),
    "a progress bar": (
        "10.65M parameters\n",
        "\r 50%|##  | {step}/1000 [00:01<00:01, 9.1it/s, val_loss=7.7]"
        "step {step} loss: train {train}, val {val}\n",
    ),
    "a dictionary": ("start\n", "{{'step': {step}, 'loss': tensor({train}), 'eval/loss': '{val}'}}\n"),
    "a fraction": ("", "[{step:,}/1,000] Train Loss = {train} | Val Loss = {val}\r\n"),
    "a line for each number": (
        "",
        "[step={step}/1000]\n    train/CrossEntropyLoss={train}\n    eval/c4/CrossEntropyLoss={val}\n",
    ),
}


def printed(line, steps=STEPS, held_out=HELD_OUT, training=TRAINING):
    points = zip(steps, held_out, training, strict=False)
    return "".join(
        line.format(step=step, val=val, train=train, ppl=np.exp(val)) for step, val, train in points
    )


@pytest.fixture
def log_of(tmp_path):
    def read(text, pattern=None):
        (tmp_path / "out.txt").write_text(text, newline="")
        return read_log(tmp_path, pattern)

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_line_with_a_step_and_a_loss_is_a_point(log_of, tmp_path, layout):
    opening, line = LAYOUTS[layout]
    log = log_of(opening + printed(line))
    assert [(tuple(x.steps), tuple(x.values)) for x in log.losses] == [(STEPS, HELD_OUT), (STEPS, TRAINING)]
    assert log.ending == "finished"
    assert log.result().counts.get("params") == (
        10_650_000 if "10.65" in opening or "650" in opening else None
    )
    for source in tmp_path, tmp_path / "out.txt":
        frame = read_runs(source, params="1e7", tokens="step*1e5").frame
        assert (tuple(frame.tokens / 1e5), tuple(frame.loss), frame.run.nunique()) == (STEPS, HELD_OUT, 1)


def test_nanogpt_needs_no_formula(tmp_path):
    (tmp_path / "a.log").write_text(LAYOUTS["nanoGPT"][0] + printed(LAYOUTS["nanoGPT"][1]))
    last = read_runs(tmp_path).frame.iloc[-1]
    assert (last.params, last.tokens, last.loss) == (10_650_000, 16_384_000, 3.5)


@pytest.mark.parametrize("layout", ["modded-nanogpt", "llm.c", "Megatron"])
def test_a_log_that_stops_short_of_its_own_total_is_unfinished(log_of, layout):
    assert log_of(printed(LAYOUTS[layout][1], STEPS[:2])).ending == "unfinished"


def test_a_test_set_does_not_replace_the_validation_loss(log_of):
    closing = " validation loss at iteration 1000 on test set | lm loss value: 9.0E+00 |\n"
    result = log_of(printed(LAYOUTS["Megatron"][1]) + closing).result()
    assert result.loss == 3.5 and 9.0 in result.metrics.values()


LINE = "step {step} | train loss {train} | val loss {val}\n"


@pytest.mark.parametrize(
    ("closing", "loss", "step"),
    [
        ("step 1100 | train loss 3.2\nFinal val loss: 3.4567\n", 3.4567, None),
        ("step 1100 | train loss 3.2\nFinal val loss: 3.5\n", 3.5, 1000),
        ("best val loss 3.1 at step 500\n", 3.5, 1000),
        ("computing the val loss 3 times\nsaved step 5000\n", 3.5, 1000),
    ],
)
def test_a_closing_line_counts_only_if_it_is_a_new_measurement(log_of, closing, loss, step):
    result = log_of(printed(LINE) + closing).result()
    assert (result.loss, result.step) == (loss, step)


def test_a_loss_that_each_line_repeats_belongs_to_its_first_step(log_of):
    log = log_of(printed(LINE, range(10, 80, 10), [5, 5, 5, 4.5, 4.5, 4.5, 4.5], range(9, 2, -1)))
    assert (log.result().step, log.last_step) == (40, 70)


def test_a_resumed_run_replaces_the_steps_that_it_repeats(log_of):
    log = log_of(
        printed(LINE, held_out=(4.5, 3.875, 9, 9)) + printed(LINE, STEPS[2:3], HELD_OUT[2:], TRAINING[2:])
    )
    assert tuple(log.series[log.held_out].values) == HELD_OUT[:3]


def test_the_output_of_a_shell_loop_is_a_run_for_each_start(tmp_path):
    text = "".join(f"params: {n}M\n" + printed(LINE, held_out=np.add(HELD_OUT, 9 / n)) for n in (18, 36, 72))
    (tmp_path / "all.log").write_text(text)
    frame = read_runs(tmp_path / "all.log", tokens="step*1e6", checkpoints="final").frame
    assert frame.params.tolist() == [18e6, 36e6, 72e6] and frame.loss.tolist() == [4, 3.75, 3.625]


def test_steps_that_start_again_with_each_epoch(log_of):
    lines = (f"epoch {e} step {s}/100 val loss {5 - e - s / 100}\n" for e in (1, 2) for s in (50, 100))
    assert log_of("".join(lines)).losses[0].steps.tolist() == [50, 100, 150, 200]


def test_a_count_that_is_printed_too_coarsely_is_not_given(log_of):
    assert log_of("number of parameters: 0.01M\n" + printed(LINE)).result().counts == {}


def test_a_pattern_of_ones_own(log_of, tmp_path, isoflop):
    text = printed("@{step} -> {train} (t)\n@{step} [x] -> {val} (v)\n")
    pattern = "@{step} -> {loss} (t) OR @{step} * -> {val_loss} (v)"
    assert [tuple(x.values) for x in log_of(text, pattern).losses] == [HELD_OUT, TRAINING]
    for source in tmp_path, tmp_path / "out.txt":
        with pytest.raises(InputError, match="log_pattern"):
            read_runs(source, params="1e7", tokens="step*1e5")
        flags = "--params=1e7", "--tokens=step*1e5", "--resamples=0", "--log-pattern", pattern
        assert "4 rows of 1 run" in isoflop("fit", source, *flags).out


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_categories=["Nd"]), max_size=40), min_size=5, max_size=5
    )
)
def test_whatever_else_is_printed_changes_nothing(noise):
    lines = printed(LINE).splitlines()
    text = "\n".join(line for pair in zip(noise, [*lines, ""], strict=True) for line in pair)
    (log,) = read_printed(text, Hints(), one_run=False)
    assert tuple(log.series[log.held_out].values) == HELD_OUT


WORDS = re.findall("[^ ]+", "step loss val 1 0 2.5 nan / : , epoch params M -3 1e999 tokens \n")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(WORDS)))
def test_any_jumble_of_its_words_is_read_or_refused(words):
    for log in read_printed(" ".join(words), Hints(), one_run=True):
        assert log.ending in ("finished", "unfinished", "diverged")
        assert all((np.diff(series.steps) > 0).all() for series in log.series.values())


@pytest.mark.parametrize(
    ("line", "params"),
    [
        ("Model: 10.0M params (5.0M non-embedding)", 1e7),
        ("Parameters: 5.0M (non-embedding), 10.0M (total)", 1e7),
        ("Model: 10.0M params", 1e7),
        ("Embedding: 2,500,000 parameters\nTotal: 10,000,000 parameters", 1e7),
        ("Embedding: 2,500,000 parameters", None),
        ("Trainable parameters: 0.085% (0.852M/10.000M)", None),
        ("Total params: 40.0M | Active params: 10.0M", 1e7),
    ],
)
def test_a_printed_size_is_the_whole_that_a_token_uses(log_of, line, params):
    assert log_of(f"{line}\n{printed(LINE)}").result().counts.get("params") == params


@pytest.mark.parametrize(
    "text",
    [
        printed(LINE) + "Best checkpoint: step 500, val loss 3.1\n",
        printed("| Eval 1 at step {step} | valid loss {val} | valid ppl {ppl:.2f}\n"),
        printed("iter {step}0 step {step} | loss train: {train}, val: n/a\niter {step}0: val loss {val}\n"),
        printed(LINE.replace("{val}", "{val:.4f}")) + "step 1250 | train loss 3.125 | val loss 3",
        printed("[{step}/1000] loss {train}\nTest: [10/20] Loss 9.5 (9.1)\nval loss {val}\n"),
        "Epoch 1/2\n" + printed(LINE, (250, 500)) + "Epoch 2/2\n" + printed(LINE, (250, 500), HELD_OUT[2:]),
    ],
    ids=["best so far", "an evaluation's number", "micro-batches", "half a line", "a test batch", "epochs"],
)
def test_numbers_that_look_like_steps_and_losses(tmp_path, text):
    (tmp_path / "a.log").write_text(text)
    frame = read_runs(tmp_path, params="1e7", tokens="step*1e5").frame
    assert (tuple(frame.tokens / 1e5), tuple(frame.loss), frame.run.nunique()) == (STEPS, HELD_OUT, 1)


@pytest.mark.parametrize(
    "text",
    [
        "total steps 3000 (warmup 200)\n" + printed(LINE),
        "Overriding: max_iters = 3000\n" + printed(LINE),
        "".join(f"Epoch [{e}/6], Step [{s}/500], Loss: 3.5\n" for e in (1, 2) for s in (250, 500)),
    ],
)
def test_a_run_that_stops_short_of_a_total_that_it_printed(log_of, text):
    assert log_of(text).ending == "unfinished"


def test_the_tokens_of_an_evaluation_are_not_the_runs(log_of):
    closing = "Final validation loss: 3.4321 (over 10,485,760 tokens)\n"
    assert log_of("tokens per step: 512\n" + printed(LINE) + closing).result().counts == {"tokens": 512_000}


def test_a_loop_whose_runs_evaluate_at_their_own_intervals(tmp_path):
    runs = (printed(LINE, np.multiply(STEPS, k), np.add(HELD_OUT, 1 / k)) for k in (1, 2, 4))
    (tmp_path / "a.log").write_text("".join(runs))
    frame = read_runs(tmp_path, params="1e7", tokens="step*1e5", checkpoints="final").frame
    assert frame.tokens.tolist() == [1e8, 2e8, 4e8] and frame.loss.tolist() == [4.5, 4, 3.75]


def test_lines_with_a_loss_and_no_step_lead_to_a_pattern(tmp_path):
    (tmp_path / "a.log").write_text(printed("| end of round {step} | time: 1.5s | valid loss {val:.3f} |\n"))
    with pytest.raises(InputError, match="log_pattern"):
        read_runs(tmp_path / "a.log")
    with pytest.raises(InputError, match=r"needs \{step\}"):
        read_runs(tmp_path, log_pattern="loss {val_loss}")
    options = {"log_pattern": "round {step} * loss {val_loss}", "params": "1e7", "tokens": "step*1e5"}
    assert tuple(read_runs(tmp_path, **options).frame.loss) == HELD_OUT
