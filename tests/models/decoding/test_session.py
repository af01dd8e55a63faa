"""Answers with drafts and a kept cache, against `generate` of the same model."""

import json
import random

import pytest
import torch
import transformers

import gllm_ext
from gllm_ext._models.decoding import drafts
from gllm_ext._models.decoding.grammar import Grammars
from gllm_ext._models.decoding.picker import Picker, Settings
from gllm_ext._models.decoding.session import Session
from gllm_ext._models.decoding.stops import StopStrings
from support import families, gguf_settings
from support.small_models import gguf_file, load
from support.tiers import folder_of
from support.tiny_models import random_model, workspace

PROMPT = [random.Random(index).randrange(3, 150) for index in range(40)]
KINDS = ["llama-biases", "gemma2", "qwen35", "lfm2"]


def model_of(name, quantize="q8_0"):
    folder = workspace() / f"decoding-{name}"
    if name in families.SPECS and not folder.exists():
        families.original(name).save_pretrained(folder)
    model = gllm_ext.load_model(
        folder if name in families.SPECS else folder_of(name), quantize=quantize, precision="exact"
    )
    model.generation_config.eos_token_id = None
    return model


def answer(session, prompt, limit=20, **settings):
    tokens = []
    session.answer(
        prompt, Picker(Settings(**settings), prompt, session._model), limit, lambda token: tokens.append(token)
    )
    return tokens


def generated(model, prompt, limit=20, **options):
    return model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False, **options)[
        0, len(prompt) :
    ].tolist()


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.9, "top_p": 0.95, "seed": 3, "frequency_penalty": 0.3}],
    ids=["greedy", "sampled"],
)
@pytest.mark.parametrize("name", KINDS)
def test_no_draft_changes_a_token(name, settings, monkeypatch):
    model = model_of(name)
    expected = answer(Session(model, prompt_lookup=False), PROMPT, 40, **settings)
    assert settings or expected == generated(model, PROMPT, 40)

    session = Session(model, draft=model_of(name, "q4_0"), prompt_lookup=False)
    assert answer(session, PROMPT, 40, **settings) == expected
    assert settings or session.drafted > 5

    def half_right(_, ids, limit, draw=random.Random(0).randrange):  # noqa: B008
        return (expected[len(ids) - len(PROMPT) :][: draw(5)] + [7] * draw(3))[:limit]

    monkeypatch.setattr(drafts.PromptLookup, "propose", half_right)
    assert answer(session := Session(model), PROMPT, 40, **settings) == expected
    assert session.drafted > 15


@pytest.mark.parametrize("name", KINDS)
def test_a_turn_computes_only_what_is_new(name):
    session = Session(model := model_of(name))
    first = answer(session, PROMPT)
    following = [*PROMPT, *first, *PROMPT[:30]]
    assert answer(session, following) == generated(model, following)
    assert session.computed == 31  # The answer's last token has not been through the model.

    rewritten = [*following[:-3], *PROMPT[5:30]]  # A template may drop the opening of the last turn.
    assert answer(session, rewritten) == generated(model, rewritten)
    assert session.computed <= 25 + 16
    assert answer(session, PROMPT[::-1]) == generated(model, PROMPT[::-1])


def test_a_draft_model_with_states_takes_its_own_drafts_back():
    session = Session(model := model_of("qwen35"), draft=model_of("qwen35"), prompt_lookup=False)
    assert answer(session, PROMPT, 30) == generated(model, PROMPT, 30)
    assert session.drafted >= 23  # It is the same model, so every draft is right unless its states are wrong.


def test_a_draft_is_refused_for_a_rope_that_changes_with_the_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    gguf_settings.model_of("llama", rope_parameters=rope).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs RoPE frequencies that do not change"):
        Session(gllm_ext.load_model(tmp_path), draft=model_of("gemma2"))


def test_an_interrupt_leaves_no_wrong_cache(monkeypatch):
    session = Session(model := model_of("gemma2"))
    answer(session, PROMPT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gllm_ext._native, "run_step", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        answer(session, PROMPT[:-1])
    assert answer(session, PROMPT) == generated(model, PROMPT)


def test_a_model_without_a_plan_ignores_its_checkpoints_preferences():
    model = random_model(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=160, eos_token_id=None))
    expected = generated(model, PROMPT)
    following = [*PROMPT, *expected, 5, 6]
    later = generated(model, following, repetition_penalty=1.5)
    model.generation_config.update(do_sample=True, temperature=5.0, no_repeat_ngram_size=1)
    assert answer(session := Session(model), PROMPT) == expected
    assert answer(session, following, repetition_penalty=1.5) == later
    assert session.computed == 3 and model.generation_config.no_repeat_ngram_size == 1


def test_prompt_lookup_drafts_only_while_it_pays():
    def drafted(ids, cost):
        lookup, counts = drafts.PromptLookup(), []
        for end in range(60, len(ids)):
            counts.append(len(proposed := lookup.propose(ids[:end], 99)))
            lookup.record(len(proposed), 1 + cost * len(proposed))
        return sum(counts[-50:]) / 50

    draw = random.Random(0)
    copied, noise = draw.choices(range(999), k=60) * 4, draw.choices(range(12), k=240)
    assert drafted(copied, 0.1) > 8
    assert drafted(noise, 0.2) < 0.3
    assert drafted(copied, 1.5) < drafted(copied, 0.1) / 2


def test_penalties_and_biases_follow_their_definitions():
    model, settings = load(), Settings(presence_penalty=1, frequency_penalty=0.5, logit_bias={2: 3.0})
    picker = Picker(settings, [0], model)
    # Token 1 starts at 4, token 2 at 0.2 + 3, and token 0 at 2.2, though it is in the prompt.
    assert [picker(torch.tensor([2.2, 4.0, 0.2, -9.0])) for _ in range(5)] == [1, 2, 1, 0, 1]


def test_stop_strings_do_not_depend_on_the_pieces():
    draw = random.Random(0)
    for _ in range(500):
        text, stops = "".join(draw.choices("abc", k=12)), ["".join(draw.choices("abc", k=size)) for size in (2, 4)]
        ends = [end for end in range(13) if text[:end].endswith(tuple(stops))]
        expected = (
            text[: ends[0] - max(len(stop) for stop in stops if text[: ends[0]].endswith(stop))] if ends else text
        )
        cuts, stream = [0, *sorted(draw.sample(range(12), 3)), 12], StopStrings(stops)
        pieces = [stream.feed(text[start:end]) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert "".join(pieces) + stream.feed("", is_last=True) == expected


def test_a_random_model_is_held_to_a_schema():
    model, tokenizer = load(), gllm_ext.load_tokenizer(gguf_file())
    schema = {"type": "array", "items": {"enum": ["a b", 12, None]}, "minItems": 2, "maxItems": 4}
    grammars, session = Grammars(tokenizer, model), Session(model)
    for seed in range(5):
        picker, tokens = Picker(Settings(temperature=1, seed=seed), PROMPT, model, grammars.of_schema(schema)), []
        session.answer(PROMPT, picker, 99, tokens.append)
        items = json.loads(tokenizer.decode(tokens[:-1]))
        assert 2 <= len(items) <= 4 and set(items) <= {"a b", 12, None}
    with pytest.raises(ValueError, match="cannot use the JSON schema"):
        grammars.of_schema({"type": "flower"})
