import importlib
import runpy
from pathlib import Path

import pytest
import torch
from harness import Compiled

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_demo_reports_one_kernel(capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "match eager's" in output
    assert "1 kernel" in output


@pytest.mark.long
def test_sentence_encoder_matches_eager_at_changing_sizes():
    pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "sentence_similarity.py"))
    try:
        tokenizer = example["AutoTokenizer"].from_pretrained(example["MODEL"])
        encoder = example["Encoder"]()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    compiled, embed = Compiled(encoder, dynamic=True), example["embed"]
    questions, answers = example["QUESTIONS"], example["ANSWERS"]
    for sentences in (questions, answers, [" ".join(answers * 3), *questions * 2]):
        got, want = embed(compiled, tokenizer, sentences), embed(encoder, tokenizer, sentences)
        torch.testing.assert_close(got, want)
    assert len(compiled.graphs) == 1
    assert all("mm" in op or "attention" in op for op in compiled.fallbacks), compiled.fallbacks
    scores = embed(compiled, tokenizer, questions) @ embed(compiled, tokenizer, answers).T
    assert scores.argmax(1).tolist() == [2, 1]


@pytest.mark.long
@pytest.mark.parametrize("bits", [None, 4])
def test_generation_gives_eagers_tokens_from_our_products(bits, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = vars(importlib.import_module("generate"))  # Dynamo looks a class's module up
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.arange(3, 9)[None]
    if bits:
        example["quantize"](model, bits)

    def tokens(count):
        return example["generate"](model, {"input_ids": prompt}, count, sample=False)[0]

    def library_products(count):
        with torch.profiler.profile() as profile:
            tokens(count)
        return sum(event.name == "aten::mm" for event in profile.events())

    expected, for_the_prompt = tokens(8), library_products(1)
    assert library_products(8) > for_the_prompt
    example["compile_decoding"](model)
    assert tokens(8) == expected
    assert library_products(8) == for_the_prompt
