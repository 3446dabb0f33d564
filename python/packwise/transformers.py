"""transformers' own command, with packed weights: `python -m packwise.transformers serve owner/repo:file.gguf`."""

import packwise

# The server loads models in processes that it spawns. They import this module again, under another name.
if __name__ in ("__main__", "__mp_main__"):
    packwise.enable()

if __name__ == "__main__":
    from packwise._integrations.hf import run_transformers_command

    run_transformers_command()
