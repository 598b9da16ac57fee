"""Launches the categorical loss."""

from __future__ import annotations

from fox_kernels.cuda.launch import Kernel, Struct, blocks_for
from fox_kernels.loss import Head, Outputs, Result, Rows

_FILE = "loss.cu"
_Head = Struct(_FILE, "Head")
_compare = Kernel(_FILE, "compare")
_weigh = Kernel(_FILE, "weigh")
_gradient = Kernel(_FILE, "gradient")


def categorical_loss(head: Head, outputs: Outputs, rows: Rows) -> Result:
    count, branches, lines, n_atoms = outputs.taken.shape
    shape = _Head(
        atoms=head.atoms,
        sizes=head.sizes,
        rows=count,
        branches=branches,
        actions=lines - head.dueling,
        n_atoms=n_atoms,
        dueling=int(head.dueling),
    )
    empty = outputs.taken.new_empty
    points, following, gaps = empty((3, count, branches, n_atoms))
    errors, surprises, weights = empty((3, count))
    parts, loss, gradient = empty((3, count, branches)), empty(()), empty(outputs.taken.shape)
    choice = rows.action, rows.legal, float(head.cvar)
    outcome = rows.reward, rows.discount, head.center, head.scale, float(head.horizon)
    _compare(count * branches, shape, *outputs, *choice, *outcome, points, following, gaps, parts)
    _weigh(
        1, shape, parts, rows.weights, rows.keep, head.fraction, errors, surprises, weights, loss
    )
    blocks = blocks_for(gradient.numel(), _gradient.threads)
    _gradient(blocks, shape, gaps, weights, rows.action, gradient)
    return Result(loss, gradient, errors, surprises, points, following)
