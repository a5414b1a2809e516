"""Writes the model of the browser test to the given folder. It recites two turns, and a greedy third never ends."""

import json
import sys
import tempfile
from pathlib import Path

from scripted import END, think, write

FIXTURE = Path(__file__).parents[2] / "crates/chat/tests/fixtures/byte_level/tokenizer.json"

# So long that no reply reaches its end while a test waits.
CONTEXT = 1 << 19

TURNS = [
    [
        *think("They want markup."),
        "Here is **bold** and <script>window.ran = true</script>",
        ' <img src="x" onerror="window.ran = true"> [a trap](javascript:alert(1)) and [a link](https://a.example/).',
        "\n\n```python\ndef answer():\n",
        "    return 42\n```\n\n- one\n  1. nested\n- two\n\n| Key | Value |\n|---|--:|\n| `a` | 1 |",
    ],
    ["The second", " reply."],
]


def main() -> None:
    tokenizer = json.loads(FIXTURE.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary[END] = len(vocabulary)
    end = {**tokenizer["added_tokens"][0], "id": vocabulary[END], "content": END}
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder) / "tokenizer.json"
        base.write_text(json.dumps({**tokenizer, "added_tokens": [end], "post_processor": None}))
        config = write(Path(sys.argv[1]), base, TURNS) / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "max_position_embeddings": CONTEXT}))


if __name__ == "__main__":
    main()
