"""Ranks sentences with all-MiniLM-L6-v2, compiled once for every batch size and length.

Needs `transformers`, and downloads the model from huggingface.co on first use.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import mlirfuse

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["What is the cat doing?", "How do compilers make reductions fast?"]
ANSWERS = [
    "The train to the coast leaves at nine.",
    "Fusing loops keeps each row on the chip, so memory is read only once.",
    "A kitten is asleep on the sofa.",
]


class Encoder(torch.nn.Module):
    """The mean of the tokens' embeddings, at unit length."""

    def __init__(self):
        super().__init__()
        self.model = AutoModel.from_pretrained(MODEL).eval()

    def forward(self, input_ids, attention_mask):
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1)
        return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1))


@torch.no_grad()
def embed(encoder, tokenizer, sentences):
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    return encoder(batch["input_ids"], batch["attention_mask"])


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    encoder = mlirfuse.compile(Encoder(), dynamic=True)
    scores = embed(encoder, tokenizer, QUESTIONS) @ embed(encoder, tokenizer, ANSWERS).T
    for question, best in zip(QUESTIONS, scores.argmax(1), strict=True):
        print(f"{question}\n    {ANSWERS[best]}")


if __name__ == "__main__":
    main()
