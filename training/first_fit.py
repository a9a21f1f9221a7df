"""Starts a head as the best linear predictor of the target's next state, which has a closed form.

The taps' part of that predictor becomes `fc`. The embedding reaches the residual only through attention, so each row
starts by attending to itself, and the embedding's part becomes the values and the output projection.
"""

from collections.abc import Callable, Iterable

import torch

from .batch import TrainingBatch
from .head import Head

_DAMPING = 0.1  # of the mean variance: directions with less are not magnified in full
_RIDGE = 0.05
_SELF_ATTENTION_SCORE = 8.0  # that a row gives itself, where unlike rows get about 0
_PREDICTION_SIZE = 0.7  # a least-squares prediction is smaller than what it predicts

Batches = Callable[[int], Iterable[TrainingBatch]]  # of about so many tokens in all


@torch.no_grad()
def fit_linear_head(head: Head, batches: Batches, autocast: torch.autocast) -> None:
    hidden = head.shape.hidden
    _whiten(head, batches(16 * hidden))
    width = (len(head.shape.taps) + 1) * hidden
    rows = 0
    gram = head.fc.weight.new_zeros(width, width)
    cross = head.fc.weight.new_zeros(width, hidden)
    for batch in batches(64 * hidden):
        with autocast:
            x = torch.cat(head.inputs(batch), 1)[batch.scored]
            gram += x.T @ x
            cross += x.T @ (batch.finals.float() @ head.final_whitening)
        rows += len(x)
    gram.diagonal().add_(_RIDGE * max(rows, 32 * hidden))
    from_taps, from_embedding = torch.linalg.solve(gram, cross).T.tensor_split([-hidden], 1)

    mixing = torch.linalg.qr(torch.randn_like(head.o_proj.weight)).Q
    head.fc.weight.copy_(from_taps)
    head.v_proj.weight.zero_()[:, :hidden] = mixing
    head.o_proj.weight.copy_(from_embedding @ mixing.T)
    head.k_proj.weight.normal_(std=(_SELF_ATTENTION_SCORE / head.shape.head_dim**0.5 / (2 * hidden)) ** 0.5)
    head.q_proj.weight.copy_(head.k_proj.weight)
    for layer, gain in ((head.gate_proj, 1), (head.up_proj, 1), (head.down_proj, 0.1)):
        layer.weight.normal_(std=gain / layer.in_features**0.5)
    head.norm.weight.fill_(_PREDICTION_SIZE)
    torch.nn.init.eye_(head.readout.weight)


def _whiten(head: Head, batches: Iterable[TrainingBatch]) -> None:
    moments = torch.zeros((), device=head.fc.weight.device)
    rows = 0
    for batch in batches:
        parts = [*(part[batch.scored] for part in head.inputs(batch)), batch.finals.float()]  # not yet whitened
        x = torch.cat(parts, 1).unflatten(1, (-1, head.shape.hidden)).transpose(0, 1)
        moments = moments + x.mT @ x
        rows = rows + x.shape[1]
    variances, axes = torch.linalg.eigh(moments / rows)
    variances = variances.clamp(min=0)
    damped = variances + _DAMPING * variances.mean(1, keepdim=True)
    # Scaled so that the results have a root mean square of 1.
    scales = (damped * (variances / damped).mean(1, keepdim=True)).sqrt()[:, None]
    whitening = (axes / scales) @ axes.mT
    head.tap_whitening.copy_(whitening[:-2])
    head.embedding_whitening.copy_(whitening[-2])
    head.final_whitening.copy_(whitening[-1])
    head.final_colouring.copy_((axes[-1] * scales[-1]) @ axes[-1].T)
