"""Tiny vocabularies, tokenizers and language models."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from gelato import SteeredModel
from gelato.tokenization.vocabulary import Vocabulary
from tests.hmms import random_hmm

END = "<end>"
CORPUS = ["The cat sat on a mat. A dog saw the cat, and the dog ran to the category."] * 10


def make_vocabulary(tokens, end=True):
    """The tokens, then an end token; text is split by longest match."""
    table = [token.encode() if isinstance(token, str) else token for token in tokens]

    def encode(text):
        data, ids = text.encode(), []
        while data:
            fitting = [token for token in table if data.startswith(token)]
            if not fitting:
                return []
            ids.append(table.index(max(fitting, key=len)))
            data = data[len(table[ids[-1]]) :]
        return ids

    return Vocabulary(table + [b""] * end, [len(table)] * end, encode)


def make_letter_tokenizer(letters):
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate([*letters, END])}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token=END)


def make_byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens([END])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token=END)


def make_sentencepiece_tokenizer():
    pieces = ["<unk>", END, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "▁a", "▁cat", "▁dog", "▁the", "a", "c", "t", "at", ">", "."]
    tokenizer = Tokenizer(models.Unigram([(p, -1.0) for p in pieces], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, bos_token=END, unk_token="<unk>"
    )


def make_tiny_model(
    tokenizer, seed=0, logits=None, config_class=GPT2Config, model_class=GPT2LMHeadModel
):
    end = tokenizer.eos_token_id
    config = config_class(
        vocab_size=logits or len(tokenizer),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.3,
        bos_token_id=end,
        eos_token_id=end,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return model_class(config).eval()


def make_steered_model(device="cpu"):
    tokenizer = make_byte_level_tokenizer()
    guide = random_hmm(0, 4, len(tokenizer), sparse=True)
    return SteeredModel(make_tiny_model(tokenizer).to(device), tokenizer, guide)


def make_constant_model(tokenizer, probabilities):
    """A model whose next-token distribution never changes."""
    model = make_tiny_model(tokenizer)
    model.lm_head = torch.nn.Linear(16, len(probabilities))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor(probabilities).clamp(min=1e-30).log()
    return model
