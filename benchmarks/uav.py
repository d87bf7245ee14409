"""The uav cases: evaluation of all gains and policies, and the REINFORCE update, beside the PyTorch twin."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

import jaxwir
from benchmarks import uav_twin
from benchmarks.peer import DEVICE, Form
from benchmarks.timing import Cases, Options, Result, Side, Work, contest
from benchmarks.training import our_steps
from jaxwir import config
from jaxwir.data import sources
from jaxwir.data.dataset import Split
from jaxwir.nn.pretrained import standardise
from jaxwir.runs import train
from jaxwir.runs.assembler import Assembler
from jaxwir.runtime import pure
from jaxwir.systems.uav import orders, trials
from jaxwir.systems.uav.assembly import Assembly

CLASSES = 30


@dataclasses.dataclass(frozen=True)
class Size:
    preset: str
    images: int  # to evaluate; 0 leaves that case out
    peer_batches: tuple[int, ...]
    update_batch: int
    steps: int
    rounds: int = 5
    compile_peer: bool = True
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)


_TINY = {"data.image_size": 24, "classifier.width": 8, "classifier.units": [1], "policy.width": 8}
SIZES = {
    "cpu": (Size("small", 64, (16, 64), 64, 2, 3), Size("paper", 0, (), 16, 1, 3)),
    "accelerator": (Size("paper", 256, (256,), 128, 5), Size("fast", 256, (256,), 64, 5)),
    "tiny": (Size("quick", 4, (4,), 4, 2, 1, False, _TINY),),
}


class Bench:
    """One model with the same weights on both sides: a trained run's, or random ones on random images."""

    def __init__(self, size: Size, run: str | None) -> None:
        self.size, count = size, max(size.images, size.update_batch)
        if run and (trained := jaxwir.open_run(run)).config["name"] == f"uav-{size.preset}":
            self.settings, self.classes, self.weights = trained.config, len(trained.classes), trained.weights()
            test = sources.load(**self.settings["data"]).test
            self.examples = test[np.arange(count) * len(test) // count]
            return
        from_scratch = {"pretrained.classifier": "", "pretrained.policy": ""}
        self.settings = config.check(config.load_config(f"uav:{size.preset}", from_scratch | dict(size.overrides)))
        random, side, self.classes = np.random.default_rng(0), self.settings["data"]["image_size"], CLASSES
        labels = random.integers(0, CLASSES, count, np.int32)
        self.examples = Split(random.integers(0, 256, (count, side, side, 3), np.uint8), labels, labels)
        self.weights = random_weights(self.parts, random)

    @property
    def parts(self) -> Assembly:
        return Assembly(self.settings, self.classes)

    def our_evaluate(self) -> Work:
        model, link = train.frozen(pure.outline(self.parts.builder())[0], self.weights), self.parts.link
        examples = self.examples[np.arange(self.size.images)]

        def work() -> tuple[np.ndarray, np.ndarray]:
            survey = trials.survey(model, link, examples.images, link.gains_db, 0)
            masks = survey.with_rivals(survey.masks[:, :-1])
            return masks, trials.send_blocks(model, examples, masks).mean(0)

        return work

    def our_update(self) -> Work:
        """Steps of the policy's last phase."""
        (stage,) = (stage for stage in self.parts.stages() if stage.name == "policy_joint")
        blueprint = pure.outline(self.parts.builder())[0]
        sizes = {"classes": self.classes, "batch": self.size.update_batch, "steps": self.size.steps}
        return our_steps(blueprint, self.weights, stage, self.parts.augment(), self.examples, **sizes)

    def _twin(self, form: Form) -> tuple[Any, Any, Tensor]:
        form.configure(freezing=True)  # it applies only where no gradient is taken
        server = uav_twin.Server(self.settings, self.weights).round_convs(
            torch.bfloat16 if form.bfloat16 else torch.float32
        )
        parts = uav_twin.Policy(self.settings, self.weights), server.eval().requires_grad_(False)
        policy, server = (part.to(DEVICE, memory_format=torch.channels_last) for part in parts)  # type: ignore[call-overload]
        return policy, server, torch.tensor(self.settings["link"]["gains_db"], device=DEVICE)

    def peer_evaluate(self, form: Form) -> Work:
        """The policy runs once for all gains. The six policies' rankings are a gift: ours are timed."""
        (policy, server, gains), examples = self._twin(form), self.examples[np.arange(self.size.images)]
        keys = jax.random.split(jax.random.key(0), len(examples))
        ranks = torch.tensor(
            np.array(orders.ranks(keys, standardise(examples.images), self.settings["grid"])), device=DEVICE
        )
        classify = form.wrap(lambda x, masks: server(uav_twin.standardise(x), masks)[0].argmax(1), frozen=True)
        policy.eval()

        @torch.inference_mode()
        def work() -> np.ndarray:
            images, labels = (torch.as_tensor(x, device=DEVICE) for x in (examples.images, examples.labels))
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=form.bfloat16):
                learned = uav_twin.greedy(policy(uav_twin.standardise(images), gains.expand(len(images), -1))[0])
            found = []
            for own in learned.unbind(1):
                for masks in (own, *(ranks < own.sum(1)[:, None, None]).unbind(1)):
                    batches = zip(images.split(form.batch), masks.contiguous().split(form.batch), strict=True)
                    found.append((torch.cat([classify(*batch).clone() for batch in batches]) == labels).float().mean())
            return torch.stack(found).cpu().numpy()

        return work

    def peer_update(self, form: Form) -> Work:
        """The peer is spared shuffling and augmentation."""
        (policy, server, gains), options = self._twin(form), self.settings["reinforce"]
        images, labels = (
            torch.as_tensor(x[: form.batch], device=DEVICE) for x in (self.examples.images, self.examples.labels)
        )
        optimizer, labels = torch.optim.AdamW(policy.parameters(), 1e-6, weight_decay=0, fused=True), labels.long()

        def play(images: Tensor, labels: Tensor, gain_db: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
            chances = logits.sigmoid().expand(-1, options["samples"], -1)
            masks = torch.cat([uav_twin.greedy(logits), torch.rand_like(chances) < chances], 1)
            return masks, uav_twin.rewards(self.settings, server, images, labels, gain_db, masks)

        choose = form.wrap(lambda x, gain_db: policy(uav_twin.standardise(x), gain_db), frozen=False)
        compiled_play = form.wrap(play, frozen=True)

        def work() -> float:
            for _ in range(self.size.steps):
                torch.compiler.cudagraph_mark_step_begin()
                optimizer.zero_grad()
                gain_db = gains[torch.randint(len(gains), (form.batch, 1), device=DEVICE)]
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=form.bfloat16):
                    choice = choose(images, gain_db)
                with torch.no_grad():
                    masks, rewards = compiled_play(images, labels, gain_db, choice[0].detach())
                loss = uav_twin.loss(options, choice, labels, masks, rewards)
                loss.backward()
                optimizer.step()
            return loss.item()

        return work


def random_weights(parts: Assembler, random: np.random.Generator) -> pure.Weights:
    """Weights under which every layer matters, and no activation grows without bound."""
    weights = {}
    for name, outline in pure.outline(parts.builder())[1].items():
        values = random.standard_normal(outline.shape, np.float32)
        if name.endswith("kernel"):
            fan_in = outline.size // outline.shape[-1]
            weights[name] = values / np.float32(fan_in**0.5)
        else:
            weights[name] = np.exp(values / 10) if name.endswith(("scale", "var")) else values / 10
    for name in (name for name in weights if name.endswith("sampler.kernel")):
        shape, inverse = weights[name].shape, name.replace("kernel", "inverse")
        kernel = np.linalg.qr(weights[name].reshape(-1, shape[-1]))[0]
        weights[name], weights[inverse] = kernel.reshape(shape), kernel.T.reshape(weights[inverse].shape)
    return weights  # type: ignore[return-value]


def _distinct(result: tuple[np.ndarray, np.ndarray]) -> dict[str, float]:
    return {"distinct": float(np.mean([len(np.unique(own.reshape(-1, own.shape[-1]), axis=0)) for own in result[0]]))}


def _race(options: Options, size: Size, case: str) -> Result:
    bench = Bench(size, options.runs.get("uav"))
    if case == "evaluate":
        ours, theirs, batches = Side(bench.our_evaluate, _distinct), bench.peer_evaluate, size.peer_batches
    else:
        ours, theirs, batches = Side(bench.our_update), bench.peer_update, (size.update_batch,)
    forms = [Form(False, True, batches[0]), *(Form(True, True, batch) for batch in batches if size.compile_peer)]
    return contest(ours, {str(form): Side(functools.partial(theirs, form)) for form in forms}, size.rounds, options)


def cases(options: Options) -> Cases:
    return {
        f"uav_{case}_{size.preset}": functools.partial(_race, options, size, case)
        for size in SIZES[options.size]
        for case in (("evaluate", "update") if size.images else ("update",))
    }
