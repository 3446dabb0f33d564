//! Reads `--config`: a TOML file with a `[[models]]` table for each model.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use packwise_engine::Sampling;
use packwise_generation::ModelKind;
use packwise_gguf::Gguf;
use packwise_server::{MAX_STOP_BYTES, MAX_STOP_STRINGS, ModelSettings, ModelSpec};
use packwise_text::{ChatInput, Message, Role, Tokenizer};
use serde::Deserialize;
use toml::Spanned;

use super::models::{ModelOpener, OpenFiles, runnable};
use crate::input;
use crate::terminal::one_line;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    models: Vec<Entry>,
}

type Key<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[models]] table")]
struct Entry {
    model: Spanned<String>,
    alias: Key<String>,
    context: Key<i64>,
    system: Key<String>,
    template: Key<String>,
    adapter: Key<String>,
    mmproj: Key<String>,
    temperature: Key<f32>,
    top_k: Key<i64>,
    top_p: Key<f32>,
    min_p: Key<f32>,
    repeat_penalty: Key<f32>,
    repeat_last_n: Key<i64>,
    frequency_penalty: Key<f32>,
    presence_penalty: Key<f32>,
    seed: Key<i64>,
    max_tokens: Key<i64>,
    stop: Key<Vec<String>>,
}

pub(super) struct ConfigFile {
    path: PathBuf,
    text: String,
    entries: Vec<Entry>,
}

impl ConfigFile {
    /// Reads the file, and checks all that can be checked without opening a model.
    pub fn read(path: &Path) -> Result<Self> {
        // TOML keeps the line ends inside a multi-line string, and a prompt should not depend on the editor.
        let text = input::read_text(path)?.replace("\r\n", "\n").replace('\r', "\n");
        let mut file = Self { path: path.to_owned(), text, entries: Vec::new() };
        let parsed = toml::from_str::<Document>(&file.text);
        file.entries = parsed.map_err(|error| file.syntax_error(&error))?.models;
        ensure!(!file.entries.is_empty(), "{} has no [[models]] table, so it names no model", input::name(path));
        for (index, entry) in file.entries.iter().enumerate() {
            file.check_alias(entry, &file.entries[..index])?;
            file.apply(entry, &mut ModelSettings::default(), Sampling::default)?;
        }
        Ok(file)
    }

    /// Opens each model, and adds it to `specs` unless one of them has its name.
    pub fn open_models(&self, opener: &ModelOpener, files: &mut OpenFiles, specs: &mut Vec<ModelSpec>) -> Result<()> {
        for entry in &self.entries {
            let spec = self.open_model(entry, opener, files)?;
            if specs.iter().any(|other| other.name == spec.name) {
                let span = entry.alias.as_ref().unwrap_or(&entry.model).span();
                bail!("{}: two models are named {:?}; give this one another alias", self.place(span), spec.name);
            }
            specs.push(spec);
        }
        Ok(())
    }

    fn open_model(&self, entry: &Entry, opener: &ModelOpener, files: &mut OpenFiles) -> Result<ModelSpec> {
        let adapter = entry.adapter.as_ref().map(|adapter| self.resolve(adapter.get_ref()));
        let mmproj = entry.mmproj.as_ref().map(|name| self.resolve_model(name.get_ref()));
        let model = self.resolve_model(entry.model.get_ref());
        let opened = files.open(&model).and_then(|opened| runnable(opener.spec(&model, opened)?));
        let mut spec = opened.with_context(|| self.place(entry.model.span()))?;
        self.apply(entry, &mut spec.settings, || Sampling::recommended(spec.file.metadata()))?;
        if let (Some(path), Some(key)) = (&adapter, &entry.adapter) {
            let failure = || format!("{}: cannot apply {}", self.place(key.span()), path.display());
            spec.settings.adapter = Some(packwise_convert::read_adapter(path, &spec.file).with_context(failure)?);
        }
        let span = entry.mmproj.as_ref().unwrap_or(&entry.model).span();
        opener.add_projector(&mut spec, &model, mmproj, adapter.as_deref()).with_context(|| self.place(span))?;
        if let Some(alias) = &entry.alias {
            // The file's own names would be ambiguous, as it may be served under several aliases.
            (spec.name, spec.alias) = (alias.get_ref().clone(), alias.get_ref().clone());
            spec.more_aliases.clear();
        }
        if let Some(key) = entry.template.as_ref().or(entry.system.as_ref()) {
            check_template(&spec.settings, &spec.file).with_context(|| self.place(key.span()))?;
        }
        Ok(spec)
    }

    fn check_alias(&self, entry: &Entry, earlier: &[Entry]) -> Result<()> {
        let Some(alias) = &entry.alias else { return Ok(()) };
        let name = alias.get_ref();
        if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
            return Err(self.error(alias, "an alias cannot be empty, have spaces around it or hold control characters"));
        }
        match earlier.iter().filter_map(|other| other.alias.as_ref()).find(|other| other.get_ref() == name) {
            Some(first) => {
                Err(self
                    .error(alias, format!("the alias {name:?} is already used on line {}", self.line(first.span()))))
            }
            None => Ok(()),
        }
    }

    /// Sets all that the entry gives and that needs no model to be read. `sampling` gives the model's own defaults.
    fn apply(&self, entry: &Entry, settings: &mut ModelSettings, sampling: impl FnOnce() -> Sampling) -> Result<()> {
        settings.context = self.count("context", &entry.context, 1)?.or(settings.context);
        settings.max_tokens = self.count("max_tokens", &entry.max_tokens, 1)?.or(settings.max_tokens);
        if let Some(key) = &entry.system {
            settings.system = Some(key.get_ref().clone()).filter(|text| !text.is_empty());
        }
        if let Some(key) = &entry.stop {
            let is_valid = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
            if key.get_ref().len() > MAX_STOP_STRINGS || !key.get_ref().iter().all(is_valid) {
                let problem = format!("stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes");
                return Err(self.error(key, problem));
            }
            settings.stop = key.get_ref().clone();
        }
        if let Some(key) = &entry.template {
            if key.get_ref().contains(['{', '\n']) {
                return Err(self.error(key, "template takes the path of a Jinja file, and not the template itself"));
            }
            settings.template =
                Some(input::read_text(&self.resolve(key.get_ref())).with_context(|| self.place(key.span()))?);
        }
        self.apply_sampling(entry, &mut settings.sampling, sampling)
    }

    fn apply_sampling(
        &self,
        entry: &Entry,
        sampling: &mut Option<Sampling>,
        default: impl FnOnce() -> Sampling,
    ) -> Result<()> {
        type Setter = fn(&mut Sampling, f32);
        let numbers: [(&Key<f32>, Setter); 6] = [
            (&entry.temperature, |sampling, value| sampling.temperature = value),
            (&entry.top_p, |sampling, value| sampling.top_p = value),
            (&entry.min_p, |sampling, value| sampling.min_p = value),
            (&entry.repeat_penalty, |sampling, value| sampling.repetition_penalty = value),
            (&entry.frequency_penalty, |sampling, value| sampling.frequency_penalty = value),
            (&entry.presence_penalty, |sampling, value| sampling.presence_penalty = value),
        ];
        let has_integers = [&entry.top_k, &entry.repeat_last_n, &entry.seed].iter().any(|key| key.is_some());
        if !has_integers && numbers.iter().all(|(key, _)| key.is_none()) {
            return Ok(());
        }
        let sampling = sampling.get_or_insert_with(default);
        for (key, set) in numbers {
            let Some(key) = key else { continue };
            set(sampling, *key.get_ref());
            sampling.validate().map_err(|error| self.error(key, error))?;
        }
        sampling.top_k = self.count("top_k", &entry.top_k, 0)?.unwrap_or(sampling.top_k);
        let last_n = self.count("repeat_last_n", &entry.repeat_last_n, -1)?;
        sampling.repeat_last_n = last_n.unwrap_or(sampling.repeat_last_n);
        sampling.seed = self.count("seed", &entry.seed, 0)?.map(|seed| seed as u64).or(sampling.seed);
        Ok(())
    }

    /// An integer of at least `min`. Where -1 is allowed, it means no limit.
    fn count(&self, name: &str, key: &Key<i64>, min: i64) -> Result<Option<usize>> {
        let Some(key) = key else { return Ok(None) };
        match *key.get_ref() {
            value if value < min => Err(self.error(key, format!("{name} must be at least {min}, not {value}"))),
            value => Ok(Some(usize::try_from(value).unwrap_or(usize::MAX))),
        }
    }

    /// A path in the file is relative to the file's folder, or starts with `~/`.
    fn resolve(&self, path: &str) -> PathBuf {
        let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty());
        in_home.unwrap_or_else(|| folder.unwrap_or(Path::new(".")).join(path))
    }

    /// A MODEL argument for `name`. What happens to be in the working directory must not take a repository's place.
    fn resolve_model(&self, name: &str) -> String {
        let place = name.rsplit_once(':').map_or(name, |(place, _tag)| place);
        let exists = |path: &str| self.resolve(path).exists() || Path::new(path).exists();
        let is_path = name.starts_with(['.', '~']) || place.to_ascii_lowercase().ends_with(".gguf");
        let is_local = !name.contains("://") && (is_path || exists(name) || exists(place));
        if is_local { self.resolve(name).to_string_lossy().into_owned() } else { name.to_owned() }
    }

    fn syntax_error(&self, error: &toml::de::Error) -> anyhow::Error {
        let Some(span) = error.span() else { return anyhow!("{}: {}", input::name(&self.path), error.message()) };
        let line = self.text.lines().nth(self.line(span.clone()) - 1).unwrap_or_default();
        let shown: String = line.trim().chars().take(100).collect();
        anyhow!("{}: {}", self.place(span), one_line(&format!("{} (in `{shown}`)", error.message())))
    }

    fn error<T>(&self, key: &Spanned<T>, problem: impl Display) -> anyhow::Error {
        anyhow!("{}: {problem}", self.place(key.span()))
    }

    fn place(&self, span: Range<usize>) -> String {
        format!("{}, line {}", input::name(&self.path), self.line(span))
    }

    fn line(&self, span: Range<usize>) -> usize {
        1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
    }
}

/// Refuses a system prompt or a template that the model would never see.
fn check_template(settings: &ModelSettings, file: &Gguf) -> Result<()> {
    let kind = ModelKind::of(&packwise_arch::Description::from_gguf(file)?);
    ensure!(kind == ModelKind::Generator, "this model embeds or reranks, so it takes no system prompt or template");
    let tokenizer = Tokenizer::from_gguf(file)?;
    let template = settings.chat_template(file, &tokenizer).context("the template must be in Jinja")?;
    let template =
        template.context("this model has no chat template to put a system prompt in; give it a `template`")?;
    let mut chat = ChatInput::default();
    chat.messages.extend(settings.system.as_deref().map(|text| Message::new(Role::System, text)));
    chat.messages.push(Message::new(Role::User, "packwise"));
    let prompt = template.apply(&tokenizer, &chat)?;
    ensure!(prompt.text.contains("packwise"), "the template leaves out the user's message");
    Ok(())
}
