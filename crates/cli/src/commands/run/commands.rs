//! The chat's slash commands.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::chat::Chat;
use super::saved_chat;
use super::transcript::Transcript;
use crate::input;
use crate::output::Output;
use crate::terminal::one_line;

const HELP: &str = "\
  /set               Show the settings
  /set NAME VALUE    Change one, as in /set temp 0.2
  /set nohistory     Stop saving what you type; /set history resumes
  /system [TEXT]     Show or set the system prompt; /system off removes it
  /image FILE        Add a picture to the next message
  /save FILE         Save the conversation as JSON
  /load FILE         Replace the conversation with a saved one
  /clear             Start over, with the same system prompt and settings
  /exit              Leave, as Ctrl-D does
  Ctrl-C stops an answer. Alt-Enter breaks a line, or put several lines between \"\"\" and \"\"\".
  To send a message that begins like a command, put a space before it.";

/// The command's name and its argument. A path such as `/usr/bin` and a comment such as `// note` are messages.
pub(super) fn parse(line: &str) -> Option<(&str, &str)> {
    let (name, argument) = first_word(line.strip_prefix('/')?);
    (!name.contains('/') && !name.starts_with('*')).then_some((name, argument))
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

/// `typed` is a path as it is, or as a shell would take it. A terminal quotes the path of a file that is dropped on it.
pub(super) fn typed_path(typed: &str) -> PathBuf {
    let is_quoted = typed.starts_with(['\'', '"']) || (cfg!(unix) && typed.contains('\\'));
    let path = match shlex::split(typed).as_deref() {
        Some([unquoted]) if is_quoted && !Path::new(typed).exists() => PathBuf::from(unquoted),
        _ => PathBuf::from(typed),
    };
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

impl Chat {
    /// After an error, nothing has changed.
    pub fn run_command(&mut self, name: &str, argument: &str) -> Result<()> {
        match name {
            "help" | "?" => tracing::info!("  {HELP}"),
            "set" => self.set(argument)?,
            "system" => self.system(argument)?,
            "show" if argument == "system" => self.system("")?,
            "show" if argument == "parameters" => self.set("")?,
            "show" => bail!("/set shows the settings, /system the system prompt, and `packwise inspect` the model"),
            "image" | "save" | "load" if argument.is_empty() => bail!("name the file, as in /{name} FILE"),
            "image" => self.add_image(&typed_path(argument))?,
            "save" => self.save(typed_path(argument))?,
            "load" => self.load(&typed_path(argument))?,
            "clear" => {
                let system = self.transcript.system.take();
                self.replace(Transcript { system, ..Transcript::default() });
                tracing::info!("Started over.");
            }
            _ => bail!("/{name} is not a command; see /help. To send it to the model, put a space before it"),
        }
        Ok(())
    }

    /// Takes Ollama's forms too.
    fn set(&mut self, argument: &str) -> Result<()> {
        let (name, value) = match first_word(argument) {
            ("", _) => {
                tracing::info!("{}", self.session.settings);
                return Ok(());
            }
            ("system", text) => return self.system(text),
            ("history" | "nohistory", "") => {
                self.editor.history.is_on = argument == "history";
                tracing::info!(
                    "What you type is {} for later chats.",
                    if argument == "history" { "saved" } else { "not saved" }
                );
                return Ok(());
            }
            ("parameter", rest) => first_word(rest),
            ("think", "") => ("reasoning-effort", "medium"),
            ("think", level) => ("reasoning-effort", level),
            ("nothink", "") => ("reasoning-effort", "none"),
            ("format", "json") => ("schema", r#"{"type": "object"}"#),
            ("noformat", "") => ("schema", "off"),
            setting => setting,
        };
        let mut settings = self.session.settings.clone();
        settings.set(name, value)?;
        self.session.check_settings(&settings)?;
        self.session.settings = settings;
        tracing::info!("Set {name} to {value}.");
        Ok(())
    }

    fn system(&mut self, text: &str) -> Result<()> {
        self.require_template()?;
        if !text.is_empty() {
            self.transcript.system = (text != "off").then(|| text.to_owned());
        }
        match &self.transcript.system {
            Some(text) => tracing::info!("The system prompt is: {text}"),
            None => tracing::info!("There is no system prompt."),
        }
        Ok(())
    }

    fn add_image(&mut self, path: &Path) -> Result<()> {
        let image = input::read_image(path)?;
        self.session.check_image(&image)?;
        self.images.push(image);
        tracing::info!("That picture goes with your next message.");
        Ok(())
    }

    fn save(&mut self, path: PathBuf) -> Result<()> {
        let output = Output::new(&path, &self.session.files)?;
        let text = saved_chat::to_text(&self.transcript, &self.session.name)?;
        if path.symlink_metadata().is_ok() && self.saved_to.as_ref() != Some(&path) {
            let question = format!("Replace {}?", one_line(&path.to_string_lossy()));
            ensure!(self.editor.confirm(&question)?, "nothing was saved");
        }
        output.write(&text)?;
        tracing::info!("Saved {} messages to {}.", self.transcript.messages.len(), path.display());
        self.saved_to = Some(path);
        Ok(())
    }

    fn load(&mut self, path: &Path) -> Result<()> {
        self.require_template()?;
        ensure!(
            path.is_file(),
            "{} is not a file; /load takes what /save wrote, and `packwise run` takes a model",
            path.display()
        );
        let transcript = saved_chat::read(path)?;
        transcript
            .messages
            .iter()
            .flat_map(|message| &message.images)
            .try_for_each(|image| self.session.check_image(image))?;
        tracing::info!("Loaded {} messages from {}.", transcript.messages.len(), path.display());
        self.replace(transcript);
        Ok(())
    }

    fn replace(&mut self, transcript: Transcript) {
        (self.transcript, self.images, self.saved_to) = (transcript, Vec::new(), None);
    }

    fn require_template(&self) -> Result<()> {
        ensure!(self.session.template.is_some(), "without a chat template, each message is continued on its own");
        Ok(())
    }
}
