"""Describe a GPT of 110,000 parameters that reads one ASCII character at a time. It has no weights.

Usage: python examples/tiny_gpt.py FOLDER
"""

import sys

from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, PreTrainedTokenizerFast

END = "<end>"


def write(folder):
    characters = [END, "\n", *map(chr, range(32, 127))]
    backend = Tokenizer(models.BPE({name: at for at, name in enumerate(characters)}, []))
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END).save_pretrained(folder)
    sizes = {"vocab_size": len(characters), "n_positions": 64, "n_embd": 64, "n_layer": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    others = {"n_head": 4, "activation_function": "gelu", "bos_token_id": 0, "eos_token_id": 0}
    GPT2Config(**sizes, **no_dropout, **others).save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1])
