"""Write models into a folder that is laid out as Ollama's store."""

import hashlib
import json


def add_blob(store, contents):
    """Store bytes, text or JSON, and return the digest and size that a manifest gives for it."""
    if not isinstance(contents, bytes):
        contents = (contents if isinstance(contents, str) else json.dumps(contents)).encode()
    digest = hashlib.sha256(contents).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(contents)
    return {"digest": f"sha256:{digest}", "size": len(contents)}


def manifest(store, **layers):
    """Each keyword is a kind of layer, with its contents."""
    return {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": {"mediaType": "application/vnd.docker.container.image.v1+json"} | add_blob(store, {}),
        "layers": [
            {"mediaType": f"application/vnd.ollama.image.{kind}"} | add_blob(store, contents)
            for kind, contents in layers.items()
        ],
    }


def add_manifest(store, path, contents):
    """`path` is the folder of manifests, the host, the namespace, the model and the tag."""
    (store / path).parent.mkdir(parents=True, exist_ok=True)
    (store / path).write_text(json.dumps(contents))


def add_model(store, name, **layers):
    """`name` is `model:tag` in Ollama's own library."""
    add_manifest(store, f"manifests/registry.ollama.ai/library/{name.replace(':', '/')}", manifest(store, **layers))
