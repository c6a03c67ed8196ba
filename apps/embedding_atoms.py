"""Learn atoms from a language model's token embeddings, and print the tokens that use each atom most."""

import argparse
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy, which safetensors needs to read that type)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

import sparsedict as sd

TOKENS_PER_HELD_OUT_TOKEN = 25

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument(
    "model",
    nargs="?",
    default="openai-community/gpt2",
    help="a Hugging Face model name, or a model's directory, or a safetensors file beside a tokenizer.json",
)
parser.add_argument("--tensor", default="wte.weight", help="the name of the embedding matrix")
parser.add_argument("--atoms", type=int, default=2048, help="the number of atoms")
parser.add_argument("--nonzero", type=int, default=16, help="the number of atoms per token")
parser.add_argument("--steps", type=int, help="the maximum number of learning steps")
parser.add_argument("--tokens", type=int, default=8, help="the number of tokens to print per atom")
parser.add_argument("-o", "--output", help="a file in which to save the model, such as atoms.safetensors")
arguments = parser.parse_args()
for option_name in ("atoms", "nonzero", "steps", "tokens"):
    if (option_value := getattr(arguments, option_name)) is not None and option_value < 1:
        parser.error(f"--{option_name} must be at least 1, but is {option_value}")


def find_model_files(model):
    """Return the paths of the weights and of the tokenizer. Download them unless `model` is a local path."""
    path, file_names = Path(model), ("model.safetensors", "tokenizer.json")
    if path.is_dir():
        return [path / name for name in file_names]
    if path.is_file() or path.suffix == ".safetensors":
        return path, path.with_name("tokenizer.json")
    return [Path(hf_hub_download(model, name)) for name in file_names]


def load_embeddings(weights_path, tensor_name):
    with safe_open(weights_path, "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        matrix_names = [name for name, shape in shapes.items() if len(shape) == 2]
        if tensor_name not in matrix_names:
            largest_names = sorted(matrix_names, key=lambda name: -shapes[name][0])[:3]
            parser.error(
                f"{weights_path} has no matrix {tensor_name!r}; specify --tensor. "
                f"The matrices with the most rows are {largest_names}"
            )
        return file.get_tensor(tensor_name).astype(np.float32, copy=False)


def format_token(tokenizer, token_id):
    """Return the quoted text of a token, or its vocabulary entry if it is only a part of a character."""
    text = tokenizer.decode([token_id], skip_special_tokens=False)
    return repr(tokenizer.id_to_token(token_id) if "\N{REPLACEMENT CHARACTER}" in text else text)


weights_path, tokenizer_path = find_model_files(arguments.model)
for required_path in (weights_path, tokenizer_path):
    if not required_path.is_file():
        parser.error(f"{required_path} does not exist; specify a model with weights and a tokenizer.json")
tokenizer = Tokenizer.from_file(str(tokenizer_path)).compile()
# Some models pad the embedding matrix with rows that no token uses.
embeddings = load_embeddings(weights_path, arguments.tensor)[: tokenizer.get_vocab_size()]
is_held_out = np.random.default_rng(0).permutation(len(embeddings)) % TOKENS_PER_HELD_OUT_TOKEN == 0

# With non-negative codes, an atom represents one feature, and not also its opposite.
dictionary = sd.learn_dictionary(
    embeddings[~is_held_out],
    arguments.atoms,
    n_nonzero=arguments.nonzero,
    positive_codes=True,
    fit_intercept=True,
    max_steps=arguments.steps,
    random_state=0,
)
if arguments.output:
    sd.save(arguments.output, dictionary)

codes = dictionary.encode(embeddings, method="multipass").codes
top_token_ids, _ = sd.top_signals(codes, n=arguments.tokens)
token_counts = codes.count_nonzero(axis=0)
sys.stdout.reconfigure(errors="backslashreplace")
for atom_index, token_ids in enumerate(top_token_ids.tolist()):
    tokens = [format_token(tokenizer, token_id) for token_id in token_ids if token_id >= 0]
    print(f"atom {atom_index} ({token_counts[atom_index]:,} tokens):", *tokens)

evaluation = sd.evaluate_dictionary(dictionary, embeddings[is_held_out], method="multipass")
print(
    f"explained variance of {is_held_out.sum():,} held-out tokens: {evaluation.explained_variance:.1%}; "
    f"atoms that no token uses: {np.count_nonzero(token_counts == 0)}"
)
