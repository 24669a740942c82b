from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from bitlathe._errors import Error
from bitlathe.nn._linear import LinearLayers


class QuantizedRecurrent(LinearLayers):
    """In place of an nn.LSTM or nn.GRU. Its child `ih_l0` has `weight_ih_l0`, and so on."""

    _settings = (
        "mode",
        "input_size",
        "hidden_size",
        "num_layers",
        "bias",
        "batch_first",
        "dropout",
        "bidirectional",
        "proj_size",
    )

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("weight_", "bias_")):
            kind, _, child = name.partition("_")
            return getattr(super().__getattr__(child), kind)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.mode}, {self.input_size}, {self.hidden_size}"

    def flatten_parameters(self) -> None:
        """Models call this before a run, and it matters only on a GPU."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        # Hidden states and then cells, as [layers and directions, 2, batch, width].
        states = None if hx is None else torch.stack(hx if self.mode == "LSTM" else (hx, hx), 1)
        if isinstance(input, PackedSequence):
            if states is not None and input.sorted_indices is not None:
                states = states[:, :, input.sorted_indices]
            count = int(input.batch_sizes[0])
            rows, states = self._run(input.data, input.batch_sizes, count, states)
            output = PackedSequence(rows, *input[1:])
            if input.unsorted_indices is not None:
                states = states[:, :, input.unsorted_indices]
        elif input.ndim == 2:
            given = None if states is None else states.unsqueeze(2)
            output, states = self._run_steps(input.unsqueeze(1), given)
            output, states = output.squeeze(1), states.squeeze(2)
        elif self.batch_first:
            output, states = self._run_steps(input.transpose(0, 1), states)
            output = output.transpose(0, 1)
        else:
            output, states = self._run_steps(input, states)
        hidden = states[:, 0].contiguous()
        return output, (hidden, states[:, 1].contiguous()) if self.mode == "LSTM" else hidden

    def _run_steps(self, steps: torch.Tensor, states: torch.Tensor | None) -> Any:
        length, count = steps.shape[:2]
        batch_sizes = torch.full((length,), count, dtype=torch.int64)
        rows, states = self._run(steps.flatten(0, 1), batch_sizes, count, states)
        return rows.unflatten(0, (length, count)), states

    def _run(self, rows: Any, batch_sizes: torch.Tensor, count: int, states: Any) -> Any:
        endings = ("", "_reverse") if self.bidirectional else ("",)
        shape = (self.num_layers * len(endings), 2, count, self.hidden_size)
        if states is None:
            states = rows.new_zeros(shape)
        if states.shape != shape:
            given = [states.shape[0], *states.shape[2:]]
            raise Error(f"the state needs shape {[shape[0], *shape[2:]]}, not {given}")
        last: list[torch.Tensor] = []
        for layer in range(self.num_layers):
            outputs = []
            for ending in endings:
                gates = getattr(self, f"ih_l{layer}{ending}")(rows)
                kernel = getattr(self, f"hh_l{layer}{ending}")._kernel
                state = states[len(last)].flatten(0, 1)
                result = kernel("recurrence", gates, state, batch_sizes, ending != "")
                outputs.append(result[: rows.shape[0]])
                last.append(result[rows.shape[0] :].unflatten(0, (2, count)))
            rows = torch.cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, torch.stack(last)

    def _split(self, state: dict[str, Any]) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
        names = [key.removeprefix("weight_") for key in state if key.startswith("weight_")]
        return {name: (state[f"weight_{name}"], state.get(f"bias_{name}")) for name in names}
