"""Opening the teacher of a distillation: a second, frozen `ModelSpec`, whose experts stay packed if they are."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import torch

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.parallelism import check_sequence_degree
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.loading.description import list_packable
from gptoss_train.loading.inference import inference_spec
from gptoss_train.loading.resolve import ROPE_OF_RELEASES, describe_source
from gptoss_train.loading.sources import open_source_collective
from gptoss_train.model.packing import pack_stored
from gptoss_train.model.spec import Freeze, ModelSpec, NoWeights
from gptoss_train.model.weights import Weights

_MODELS_OF_RELEASES = {
    "openai/gpt-oss-20b": ModelConfig(),
    "openai/gpt-oss-120b": ModelConfig(num_hidden_layers=36, num_local_experts=128),
}
# The digest of a parameter takes this many elements at a time.
_DIGEST_CHUNK_VALUES = 2**24


@dataclass(frozen=True)
class OpenedTeacher:
    """A teacher whose weights can be read. `name` is the value of `distill.teacher`."""

    name: str
    spec: ModelSpec
    tokenizer: Tokenizer | None
    # A digest of all that decides its predictions. It does not depend on where the weights lie.
    fingerprint: str


def needs_teacher(stages: Iterable[Stage]) -> bool:
    """Return whether any of the stages distills."""
    return any(stage.distill_weight for stage in stages)


def make_teacher_spec(weights: Weights) -> ModelSpec:
    """Return weights as a teacher holds them."""
    return pack_stored(ModelSpec.of(weights).with_transforms(Freeze(tuple(Role))))


def open_teacher(config: TrainConfig, peers: Peers, device: torch.device) -> OpenedTeacher:
    """Open `distill.teacher`, and read it once for its fingerprint, which also checks its values. Collective."""
    name = str(config.distill.teacher)
    try:
        source = open_source_collective(name, config.data.cache, peers, device)
        tokenizer = peers.run_on_all_ranks(lambda: source.tokenizer)
        spec = make_teacher_spec(inference_spec(source, device=device))
        return OpenedTeacher(name, spec, tokenizer, _compute_fingerprint(spec, peers))
    except UserError as error:
        advice = "If it has moved, state its new place. To train without it, use distill.teacher=null."
        error.args = (f"distill.teacher={name} cannot be opened. {error} {advice}",)
        raise


def describe_teacher(config: TrainConfig, stages: Iterable[Stage], student: ModelConfig) -> ModelSpec | None:
    """Return the teacher of these stages without its weights, which are not downloaded. None if they have none."""
    if not needs_teacher(stages):
        return None
    name = str(config.distill.teacher)
    try:
        described = describe_source(name) or _describe_release(name)
    except UserError as error:
        raise UserError(f"distill.teacher={name} cannot be opened. {error}") from None
    _check_vocab_size(described.config, student, name)
    return make_teacher_spec(described)


def _describe_release(name: str) -> NoWeights:
    """Describe one of OpenAI's releases when the Hub cannot be reached, and refuse any other name."""
    model = _MODELS_OF_RELEASES.get(name.lower())
    if model is None:
        raise UserError("It is not a folder here, and the Hub did not give its settings.")
    return NoWeights(model, ROPE_OF_RELEASES, list_packable(model))


def _check_vocab_size(teacher: ModelConfig, student: ModelConfig, name: str) -> None:
    """Refuse a teacher whose logits are over another number of tokens."""
    if teacher.vocab_size != student.vocab_size:
        raise UserError(
            f"distill.teacher={name} has a vocabulary of {teacher.vocab_size:,} tokens, and the model one of "
            f"{student.vocab_size:,}. Distillation needs the same vocabulary in both."
        )


def check_teacher_vocabulary(teacher: OpenedTeacher, student: ModelSpec, tokenizer: Tokenizer) -> None:
    """Refuse a teacher whose ids are not the run's. The student's vocabulary grows if the tokenizer needs that."""
    _check_vocab_size(teacher.spec.config, student.with_vocabulary(tokenizer.size).config, teacher.name)
    if teacher.tokenizer is None:
        raise UserError(
            f"distill.teacher={teacher.name} has no tokenizer.json, so nothing shows that its ids are the run's. Copy "
            "the one that it was trained with into its folder."
        )
    ours = tokenizer.backend.get_vocab()
    theirs = teacher.tokenizer.backend.get_vocab()
    differing = {token_id for _, token_id in ours.items() ^ theirs.items()}
    added = [token for token in tokenizer.metadata.added if token not in theirs]
    if added:
        raise UserError(
            f"distill.teacher={teacher.name} lacks {len(added)} token(s) that the run adds, such as {added[0]}. "
            "They come from tokenizer.add_tokens, or from a source of chats if the tokenizer has no chat template. "
            "Leave those out, or take a teacher that was trained with them."
        )
    if differing:
        first = min(differing)
        our_token, their_token = (each.backend.id_to_token(first) for each in (tokenizer, teacher.tokenizer))
        raise UserError(
            f"distill.teacher={teacher.name} has another vocabulary than the run: {len(differing):,} id(s) differ, "
            f"such as {first}, which is {their_token!r} there and {our_token!r} here. Start from weights with its "
            "tokenizer, or for a new model name that with tokenizer=hf tokenizer.name=FOLDER."
        )


def check_teacher_layout(teacher: ModelConfig, stages: Iterable[Stage], ranks: int) -> None:
    """Refuse a sequence-parallel degree that does not divide the teacher's heads."""
    try:
        for stage in stages:
            if stage.distill_weight:
                key = f"stages.{stage.name}.sequence_parallel"
                check_sequence_degree(key, stage.sequence_parallel, teacher, stage.seq_len, ranks)
    except UserError as error:
        raise UserError(f"The teacher is sharded like the model, and for the teacher {error}") from None


def _compute_fingerprint(spec: ModelSpec, peers: Peers) -> str:
    """Return a digest of a model's settings and weights. The ranks divide the reading. Collective."""
    names = list(spec.declarations)[peers.rank :: peers.size]
    own = peers.run_on_all_ranks(lambda: {name: _digest_parameter(spec, name) for name in names})
    digests: dict[str, str] = {}
    for of_rank in peers.gather(own):
        digests |= of_rank

    # A setting that a later release adds has its default here, and so leaves the digest as it was.
    defaults = asdict(ModelConfig())
    settings = {key: value for key, value in asdict(spec.config).items() if value != defaults[key]}
    rope = [spec.rope.original_length, spec.rope.length, spec.rope.yarn_factor, *spec.rope.betas]
    content = json.dumps([settings, rope, spec.adapters and spec.adapters.scale, digests], sort_keys=True)
    return peers.broadcast(hashlib.sha256(content.encode()).hexdigest())


def _digest_parameter(spec: ModelSpec, name: str) -> str:
    """Return the SHA-256 of a parameter's values in fp32, or of its bytes if it is packed."""
    declared = spec.declarations[name]
    digest = hashlib.sha256()
    for start in range(0, declared.held_size, _DIGEST_CHUNK_VALUES):
        stop = min(start + _DIGEST_CHUNK_VALUES, declared.held_size)
        digest.update(spec.read(name, start, stop, declared.held_kind).cpu().contiguous().numpy().data)
    return digest.hexdigest()
