import json
import pickle

import msgspec
import pytest
from transformers import AutoTokenizer

from nybble.core.errors import ContextLengthError, RequestError, StartupError
from nybble.frontend.input_processor import Prompt
from nybble.frontend.params import Options, SamplingParams
from nybble.frontend.tokenizer import truncate
from tests.frontend.conftest import write_sentencepiece
from tests.support.tiny_tokenizer import TURN_END


def request(frontend, prompt=(5, 6), **options):
    content = prompt if isinstance(prompt, str) else list(prompt)
    return frontend.process([Prompt(content)], Options(**options).to_options())[0].request


def test_the_request_overrides_the_generation_config_which_overrides_the_engine(make_frontend):
    frontend = make_frontend({"temperature": 0.5, "top_k": 7, "max_new_tokens": 9})
    sampling = request(frontend, top_k=3).sampling
    assert (sampling.top_k, sampling.temperature, sampling.max_tokens, sampling.top_p) == (3, 0.5, 9, 1.0)
    assert request(frontend, max_tokens=20, top_k=-1).sampling.max_tokens == 20
    assert request(frontend, top_k=-1).sampling.top_k == 0


@pytest.mark.parametrize(
    ("options", "penalty", "window"),
    [
        ({}, 1.5, 0),
        ({"repeat_penalty": 1.1}, 1.1, 64),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1, "repeat_last_n": 3}, 1.1, 3),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, 1, 0),
        ({"repeat_penalty": 1, "repeat_last_n": 64}, 1, 0),
        ({"repeat_penalty": 1, "repetition_penalty": 1.2}, 1.2, 0),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.2}, 1.2, 0),
    ],
)
def test_llama_cpps_penalty_counts_only_the_last_tokens(make_frontend, options, penalty, window):
    sampling = request(make_frontend({"repetition_penalty": 1.5}), **options).sampling
    assert (sampling.repetition_penalty, sampling.penalty_window) == (penalty, window)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_truncated_as_transformers_does_it_and_keeps_its_start_token(make_frontend, folder, side):
    write_sentencepiece(folder)
    frontend, text = make_frontend(), "ab a é b ab b a"
    theirs = AutoTokenizer.from_pretrained(folder, truncation_side=side)
    for keep in 2, 5, 60:
        found = request(frontend, text, truncate_prompt_tokens=keep, truncation_side=side).prompt
        assert found == theirs.encode(text, truncation=True, max_length=keep)
    kept = request(frontend, range(9), truncate_prompt_tokens=2, truncation_side=side).prompt
    assert kept == {"left": [7, 8], "right": [0, 1]}[side]


def test_flags_replace_the_generation_config_but_not_its_end_tokens(make_frontend, caplog):
    frontend = make_frontend(
        {"temperature": 0.5, "eos_token_id": 11},
        generation_config="vllm",
        override_generation_config={"top_p": 0.3, "max_new_tokens": 4, "num_beams": 2},
    )
    sampling = request(frontend, max_tokens=20).sampling
    assert (sampling.temperature, sampling.top_p, sampling.max_tokens) == (1.0, 0.3, 4)
    assert 11 in sampling.end_token_ids
    assert "no effect: num_beams" in caplog.text


def test_suppressed_tokens_outlast_the_flags_unless_named(make_frontend):
    generation = {"suppress_tokens": [12, 11, 400, -1]}
    frontend = make_frontend(generation, generation_config="vllm")
    assert request(frontend).sampling.bad_words == [[11], [12]]
    assert request(frontend, allowed_token_ids=[12]).sampling.bad_words == [[11]]
    assert not request(make_frontend(generation, override_generation_config={"suppress_tokens": []})).sampling.bad_words


def test_the_tokenizers_end_of_turn_counts_where_only_a_text_config_names_an_end_token(make_frontend, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": {"eos_token_id": 10}}))
    assert request(make_frontend()).sampling.end_token_ids == [TURN_END, 10]


def test_end_tokens_come_from_the_tokenizer_and_both_configs(make_frontend, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 10}))
    frontend = make_frontend({"eos_token_id": [11, 12, 4000]})
    assert request(frontend).sampling.end_token_ids == [TURN_END, 10, 11, 12]


def test_seeds_are_per_choice_and_follow_the_request_or_else_the_flag(make_frontend):
    def seeds(frontend, **options):
        return [choice.request.sampling.seed for choice in frontend.process([Prompt([5])], Options(n=3, **options))]

    one, same, other = make_frontend(seed=1), make_frontend(seed=1), make_frontend(seed=2)
    first = seeds(one)
    assert first == seeds(same, seed=-1)
    assert len({*first, *seeds(one), *seeds(other)}) == 9
    assert seeds(one, seed=8) == seeds(other, seed=8)
    assert not {*seeds(one, seed=8)} & {*seeds(one, seed=9)}


def test_the_output_limit_shrinks_to_the_room_that_is_left(make_frontend):
    frontend = make_frontend()
    sampling = request(frontend, [5] * 60, max_tokens=50, min_tokens=30).sampling
    assert (sampling.max_tokens, sampling.min_tokens) == (4, 4)
    assert request(frontend, [5] * 64, max_tokens=0).sampling.max_tokens == 0
    with pytest.raises(RequestError, match=r"maximum context length is 64 tokens, but the prompt has 64 tokens"):
        request(frontend, [5] * 64)


def test_a_default_length_beyond_the_context_is_not_the_callers_mistake(make_frontend):
    frontend = make_frontend({"max_new_tokens": 2048})
    assert request(frontend).sampling.max_tokens == 62
    assert request(frontend, max_tokens=frontend.default_completion_tokens).sampling.max_tokens == 62


def test_truncation_keeps_the_end_of_the_prompt(make_frontend):
    frontend = make_frontend()
    assert request(frontend, range(100), truncate_prompt_tokens=3).prompt == [97, 98, 99]
    assert request(frontend, range(100), truncate_prompt_tokens=-1, max_tokens=60).prompt == [96, 97, 98, 99]
    assert len(request(frontend, "x" * 10_000, truncate_prompt_tokens=5).prompt) == 5
    with pytest.raises(RequestError, match="no room"):
        request(frontend, range(100), truncate_prompt_tokens=-1, max_tokens=64)


def test_a_huge_prompt_is_refused_by_its_size_but_one_of_long_tokens_is_not(make_frontend):
    frontend = make_frontend()
    with pytest.raises(RequestError, match=r"maximum context length is 64 tokens.* 100000 characters"):
        request(frontend, "x" * 100_000)
    assert len(request(frontend, "<|endoftext|>" * 63).prompt) == 63


def test_a_text_is_read_only_until_it_is_known_to_be_too_long(byte_level, monkeypatch):
    read, encode = [], byte_level.encode
    monkeypatch.setattr(byte_level, "encode", lambda text, **options: read.append(text) or encode(text, **options))
    assert byte_level.surely_exceeds(["~" * 1_000_000], 100_000, "prompt")
    assert 100_000 < sum(map(len, read)) < 200_000
    assert not byte_level.surely_exceeds(["<|endoftext|>" * 20_000], 20_000, "prompt")  # Its slices cut tokens.


def test_odd_but_valid_values_are_brought_into_the_engines_range(make_frontend):
    odd = {"temperature": 1e-40, "top_k": 10**30, "seed": -(10**30), "repetition_penalty": 1e-300}
    admitted = request(make_frontend(max_logprobs=-1), **odd, logit_bias={1: 1e300}, logprobs=10**6)
    sampling = msgspec.msgpack.decode(msgspec.msgpack.encode(admitted), type=type(admitted)).sampling
    assert (sampling.temperature, sampling.top_k, sampling.logit_bias, sampling.logprobs) == (0, 0, {1: 100}, 400)
    assert sampling.repetition_penalty == 1e-10


def test_a_bad_word_is_banned_with_and_without_a_space(make_frontend):
    frontend = make_frontend()
    banned = request(frontend, bad_words=["fox"]).sampling.bad_words
    assert sorted(map(frontend.tokenizer.decode, banned)) == [" fox", "fox"]


def test_sampling_params_are_checked_where_they_are_written():
    with pytest.raises(ValueError, match="temperature"):
        SamplingParams(temperature=float("nan"))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"generation": {"top_p": 7}}, r"top_p.*--override-generation-config"),
        ({"generation": {"eos_token_id": "</s>"}}, "eos_token_id"),
        ({"generation": {"suppress_tokens": ["</s>"]}}, "suppress_tokens"),
        ({"generation_config": "no/such/folder"}, "--generation-config takes"),
        ({"chat_template": "no/such/file.jinja"}, "--chat-template takes"),
        ({"chat_template": "{% if messages %}"}, "not valid Jinja"),
        ({"chat_template": "{{ prompt }}"}, "not a Jinja template of `messages`"),
        ({"generation": {"max_new_tokens": 0}}, "max_new_tokens"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "--default-chat-template-kwargs"),
    ],
)
def test_bad_files_and_flags_stop_the_start(make_frontend, options, remedy):
    with pytest.raises(StartupError, match=remedy):
        make_frontend(**options)


def test_a_damaged_or_missing_tokenizer_stops_the_start(make_frontend, folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(StartupError, match=r"Cannot read the tokenizer.*--tokenizer"):
        make_frontend()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"has no tokenizer.*--tokenizer"):
        make_frontend()


def test_code_in_a_checkpoint_is_never_run(make_frontend, folder, caplog):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    make_frontend(trust_remote_code=True)
    assert not (folder / "ran").exists()
    assert "--trust-remote-code has no effect" in caplog.text


@pytest.mark.parametrize("content", ["", "chatml", '{"model_name": "x"}', '{"chat_template": "{{ messages }}"}'])
def test_a_file_that_is_no_template_stops_the_start(make_frontend, folder, content):
    (folder / "own").write_text(content)
    with pytest.raises(StartupError, match="not a Jinja template"):
        make_frontend(chat_template=str(folder / "own"))


def test_a_models_own_broken_template_is_pointed_out(make_frontend, folder, caplog):
    (folder / "chat_template.jinja").write_text("{% if %}")
    make_frontend()
    assert "chat template is not valid Jinja" in caplog.text


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"), [("version https://git-lfs", "Git LFS"), ('{"a": 1,}', "not valid JSON")]
)
def test_a_damaged_tokenizer_file_is_named(make_frontend, folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(StartupError, match=f"{name} is (a )?{cause}"):
        make_frontend()


def test_only_a_context_overflow_has_its_error_type(make_frontend):
    frontend = make_frontend()
    for content, options in ([5] * 64, {}), ("word " * 5000, {}), ("Hi", {"max_tokens": 65}):
        with pytest.raises(ContextLengthError, match="maximum context length is 64 tokens") as caught:
            frontend.process([Prompt(content)], Options(**options))
        assert pickle.loads(pickle.dumps(caught.value)).field == caught.value.field
    with pytest.raises(RequestError) as caught:
        frontend.process([Prompt([400])], Options())
    assert not isinstance(caught.value, ContextLengthError)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokens_of_a_long_texts_end_are_those_of_the_whole(byte_level, side):
    text = " ".join(map(str, range(20_000)))
    whole = byte_level.encode(text, add_special_tokens=False, field="")
    part = byte_level.encode_at_least(text, 500, field="", side=side)
    assert len(part) < len(whole) / 10
    assert truncate(part, 500, side) == truncate(whole, 500, side)
