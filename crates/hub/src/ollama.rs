//! Reads Ollama's local store, and never writes to it:
//!
//! ```text
//! manifests-v2/HOST/NAMESPACE/MODEL/TAG    a manifest, or a list of manifests for several runners
//! manifests/HOST/NAMESPACE/MODEL/TAG       the same, from earlier versions
//! blobs/sha256-HASH                        the layers that a manifest names
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::listing::{entries, is_hex};
use crate::{Error, Result};

const PUBLIC_HOSTS: [&str; 2] = ["registry.ollama.ai", "ollama.com"];
const LAYER_PREFIX: &str = "application/vnd.ollama.image.";

/// A model in Ollama's store. Each path is a layer's blob.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OllamaModel {
    pub gguf: PathBuf,
    pub projector: Option<PathBuf>,
    pub adapter: Option<PathBuf>,
    /// The system prompt, as text.
    pub system: Option<PathBuf>,
    /// A JSON object of the Modelfile's parameters.
    pub params: Option<PathBuf>,
    /// The kinds of the remaining layers that affect answers, such as `template`.
    pub other_layers: Vec<String>,
}

pub(crate) struct Store {
    root: PathBuf,
    /// By the names that `ollama list` shows.
    manifests: BTreeMap<String, PathBuf>,
}

impl Store {
    /// Opens the first of `roots` that has a model.
    pub(crate) fn open(roots: Vec<PathBuf>) -> Self {
        let mut stores = roots.into_iter().map(|root| Self { manifests: find_manifests(&root), root });
        let empty = Self { root: PathBuf::new(), manifests: BTreeMap::new() };
        stores.find(|store| !store.manifests.is_empty()).unwrap_or(empty)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.manifests.keys().map(String::as_str)
    }

    /// The store's own spelling of a name, if it has that model.
    pub(crate) fn find(&self, typed: &str) -> Option<&str> {
        let typed = typed.strip_prefix("https://").unwrap_or(typed);
        let (path, tag) = typed.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((typed, "latest"));
        let wanted = match path.split('/').collect::<Vec<_>>()[..] {
            [model] => short_name(PUBLIC_HOSTS[0], "library", model, tag),
            [namespace, model] => short_name(PUBLIC_HOSTS[0], namespace, model, tag),
            [host, namespace, model] => short_name(host, namespace, model, tag),
            _ => return None,
        };
        self.names().find(|name| name.eq_ignore_ascii_case(&wanted))
    }

    /// `name` is one of [`names`](Self::names).
    pub(crate) fn read(&self, name: &str) -> Result<OllamaModel> {
        let unusable = |problem: &str| Error::Ollama { name: name.into(), problem: problem.into() };
        let manifest = read_json(&self.manifests[name]).map_err(|cause| {
            unusable(&format!("has a manifest that cannot be read ({cause}); pull it again with Ollama"))
        })?;
        let manifest = self.gguf_variant(manifest);
        let (mut model, mut ggufs) = (OllamaModel::default(), Vec::new());
        for layer in layers(&manifest) {
            let kind = kind_of(layer);
            let blob = || {
                let blob = self.blob(layer).filter(|blob| blob.is_file());
                blob.ok_or_else(|| unusable(&format!("lacks its {kind} layer; pull it again with Ollama")))
            };
            match kind {
                "model" => ggufs.push(blob()?),
                "projector" if model.projector.is_none() => model.projector = Some(blob()?),
                "adapter" if model.adapter.is_none() => model.adapter = Some(blob()?),
                "system" => model.system = Some(blob()?),
                "params" => model.params = Some(blob()?),
                "license" => {}
                "projector" | "adapter" => model.other_layers.push(format!("second {kind}")),
                _ => model.other_layers.push(kind.to_owned()),
            }
        }
        match &ggufs[..] {
            [gguf] => Ok(OllamaModel { gguf: gguf.clone(), ..model }),
            [] => Err(unusable("has no GGUF layer, as with cloud and MLX models; name a Hugging Face repository")),
            _ => Err(unusable("is split over several layers; name its Hugging Face repository")),
        }
    }

    /// Of a list of manifests, the first that has been pulled and has a GGUF model.
    fn gguf_variant(&self, manifest: Value) -> Value {
        let children = manifest["manifests"].as_array().into_iter().flatten();
        let mut variants = children.filter_map(|child| match child.get("layers") {
            Some(_) => Some(child.clone()),
            None => read_json(&self.blob(child)?).ok(),
        });
        let is_gguf = |layer: &Value| kind_of(layer) == "model" && self.blob(layer).is_some_and(|blob| blob.is_file());
        variants.find(|variant| layers(variant).any(is_gguf)).unwrap_or(manifest)
    }

    fn blob(&self, layer: &Value) -> Option<PathBuf> {
        let hash = layer["digest"].as_str()?.strip_prefix("sha256")?.strip_prefix([':', '-'])?;
        is_hex(hash, 64).then(|| self.root.join("blobs").join(format!("sha256-{hash}")))
    }
}

fn layers(manifest: &Value) -> impl Iterator<Item = &Value> {
    manifest["layers"].as_array().into_iter().flatten()
}

fn kind_of(layer: &Value) -> &str {
    let media_type = layer["mediaType"].as_str().unwrap_or("unnamed");
    media_type.strip_prefix(LAYER_PREFIX).unwrap_or(media_type)
}

fn read_json(path: &Path) -> std::io::Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn find_manifests(root: &Path) -> BTreeMap<String, PathBuf> {
    let mut manifests = BTreeMap::new();
    // The newer folder comes last, so that its entries win.
    for tree in ["manifests", "manifests-v2"] {
        for (host, folder) in entries(&root.join(tree)) {
            for (namespace, folder) in entries(&folder) {
                for (model, folder) in entries(&folder) {
                    let tags =
                        entries(&folder).into_iter().filter(|(tag, file)| !tag.starts_with('.') && file.is_file());
                    let host = host.replace("%3A", ":");
                    manifests.extend(tags.map(|(tag, file)| (short_name(&host, &namespace, &model, &tag), file)));
                }
            }
        }
    }
    manifests
}

fn short_name(host: &str, namespace: &str, model: &str, tag: &str) -> String {
    match (PUBLIC_HOSTS.contains(&host), namespace) {
        (true, "library") => format!("{model}:{tag}"),
        (true, _) => format!("{namespace}/{model}:{tag}"),
        (false, _) => format!("{host}/{namespace}/{model}:{tag}"),
    }
}
