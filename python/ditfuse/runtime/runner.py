"""What one process keeps for all its requests: weights, ranks, LoRAs and recent prompts. Each rank has one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import torch

from .. import ops
from ..errors import RunError, first_line, is_out_of_memory, note
from ..ops import _cards
from . import device as devices
from . import engine_checks, loras, memory, torch_settings
from .backends import backends_for
from .component import Component, ComponentSpec
from .distributed.degrees import shard_layout
from .distributed.mesh import DistributedMesh, Mesh
from .family import Family
from .prompts import PromptCache
from .request import Request
from .weights import Setup, WeightStore

_ACTIVITIES = {"text_encoder": "encoding text", "image_encoder": "encoding the image"}


class Runner:
    """A request's own state is in its `Run`, and never here."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.degrees = engine_checks.check_engine(family)
        self._usual_options = engine_checks.usual_options(family)
        self.weights = WeightStore(family.device, family.engine.enable_torch_compile)
        self.mesh = Mesh()
        self.loras = loras.Loras()  # those that new requests get
        self.call_numbers = itertools.count(1)
        self.prompts = PromptCache(family, self.weights)
        self._has_failed = False

    @property
    def memory_plan(self) -> str:
        return self.weights.setup.plan.description

    @property
    def alive(self) -> bool:
        usual = self.weights.setup._replace(loras=self.loras, quantization=self._usual_options.quantization)
        return not (self._has_failed and self.weights.has_lost_files(usual))

    @contextlib.contextmanager
    def explaining(self, activity: str) -> Iterator[None]:
        """Says what was being done if memory runs out."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            self._has_failed = True
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            where = f" on rank {self.mesh.rank}" if self.degrees.world > 1 else ""
            hint = "try a smaller size, or a lower --max-memory so that more is offloaded"
            activity = _ACTIVITIES.get(activity, activity)
            reworded = RunError(f"out of memory{where} while {activity}; {hint} ({first_line(error)})")
            vars(reworded).update(vars(error))  # Such as whether the ranks are still in step.
            raise reworded from None

    @contextlib.contextmanager
    def working(self, activity: str) -> Iterator[None]:
        """The modes in which all work is done. They must never span a yield, or a call to the user's code."""
        engine = self.family.engine
        with (
            self.explaining(activity),
            torch_settings.pinned(exact=engine.dit_precision == "fp32"),
            backends_for(engine, activity),
            _many_recompiles() if engine.enable_torch_compile else contextlib.nullcontext(),
        ):
            yield

    def verify(self, request: Request | None) -> None:
        """Fetches the files that the request needs, and checks every tensor's name and shape."""
        with self.working("loading"):
            self.weights.add(self.family.components_for(request))

    def read_loras(self, selection: loras.Selection) -> loras.Loras:
        if not selection:
            return loras.Loras()

        def opened(spec: ComponentSpec) -> Component:
            self.weights.add([spec])
            return self.weights[spec.name]

        with self.working("setting a LoRA"):
            self.family.check_loras([file for _, file in selection])
            return loras.read(selection, self.family.components, opened)

    def set_lora(self, selection: loras.Selection) -> None:
        chosen = self.read_loras(selection)
        with self.working("setting a LoRA"):
            self.weights.activate(self.weights.setup._replace(loras=chosen))
        self.loras = chosen

    def prepare(self, request: Request | None, on_plan: Callable[[str], None] | None) -> None:
        family = self.family
        self.verify(request)
        with self.working("loading"):
            if self.mesh.degrees != self.degrees:
                shards = shard_layout(family.engine, self.degrees.world)
                self.mesh = DistributedMesh(self.degrees, shards, family.device, family.engine.dist_timeout)
                self.weights.split(self.mesh.tp)
            self.mesh.call_number = next(self.call_numbers)
            self._probe()
        setup = self.plan(request, self.loras)
        if on_plan:
            on_plan(setup.plan.description)
        with self.working("loading"):
            self.weights.activate(setup)

    def _probe(self) -> None:
        """A backend that was named but cannot run here should say so before any weight is read."""
        family = self.family
        probe = torch.ones(1, 128, 2, 128, dtype=family.dit.dtype, device=family.device)
        ops.attention(*ops.qk_norm(probe, probe, None, None), probe, return_lse=self.degrees.ring > 1)
        card = _cards.card_of(family.device)
        if card and not card.has_bf16 and family.dit.dtype == torch.bfloat16:
            advice = "use --dit-precision fp16" if family.fp16_works else f"{family.model_id} overflows fp16"
            note(f"the {card.name} has no bf16 instructions, so bf16 is slow on it; {advice}")

    def plan(self, request: Request | None, chosen: loras.Loras) -> Setup:
        """Every rank looks at the free memory before any takes some, and all refuse if one does."""
        options = request.options if request else self._usual_options
        setups = []
        with self.working("loading"):
            arguments = self.family, self.weights, self.mesh, options, request, chosen
            self.mesh.all_gather_object(lambda: setups.append(memory.plan_request(*arguments)))
        return setups[0]

    def peak_memory_mib(self) -> dict[str, int]:
        return devices.peak_memory_mib(self.family.device)

    def close(self) -> None:
        self.weights.close()
        self.mesh.close()


def _many_recompiles() -> contextlib.AbstractContextManager:
    """Every block, size and dtype shares one function's compiled versions, and torch gives up at the ninth."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024)
