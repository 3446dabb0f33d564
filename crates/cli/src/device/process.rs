//! Starts a trial's process and asks it questions, and survives its crashing or hanging.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use packwise_engine::Options;
use packwise_gguf::Gguf;
use packwise_gpu::{Tuning, Variant};
use serde::de::DeserializeOwned;

use super::protocol::{ANSWER_PREFIX, Accuracy, Adapter, Baseline, Failure, Request, Setup, Times};
use super::search::Examiner;

/// How long a driver may take to list its adapters. For other requests it has several times as long.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
const TIMEOUTS_PER_REQUEST: u32 = 4;

static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

/// Gives the program and the arguments that start the `packwise` command, where that is not this process's own program.
pub fn set_launcher(words: Vec<OsString>) {
    LAUNCHER.get_or_init(|| words);
}

pub(super) struct TrialProcess {
    pub file: Gguf,
    pub options: Options,
    /// Whether the last request ran out of time.
    pub has_hung: bool,
    /// How long the CPU took for its part. A larger model is given longer on the GPU.
    cpu_time: Duration,
    child: Option<Child>,
}

struct Child {
    /// Taken only when it is dropped.
    process: Option<process::Child>,
    requests: process::ChildStdin,
    answers: Receiver<String>,
}

impl Child {
    fn start(file: &Gguf) -> io::Result<Self> {
        let words = LAUNCHER.get().cloned().map_or_else(|| env::current_exe().map(|path| vec![path.into()]), Ok)?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg(super::child::COMMAND).arg(file.path());
        // Otherwise Ctrl-C would end it, and that would be remembered as the driver's crash.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (requests, output) = process.stdin.take().zip(process.stdout.take()).expect("both are pipes");
        let (sender, answers) = mpsc::channel();
        thread::Builder::new().name("gpu-trial".into()).spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                if let Some(answer) = String::from_utf8_lossy(&line).strip_prefix(ANSWER_PREFIX) {
                    let _ = sender.send(answer.to_owned());
                }
            }
        })?;
        Ok(Self { process: Some(process), requests, answers })
    }

    /// How it ended, once its output has.
    fn ending(&mut self) -> Failure {
        let process = self.process.as_mut().expect("it has not been dropped");
        for _ in 0..100 {
            match process.try_wait() {
                // A program that could not start the command is no evidence against the driver.
                Ok(Some(status)) if matches!(status.code(), Some(1 | 2)) => {
                    return Failure::passing(format_args!("the trial's process failed ({status})"));
                }
                Ok(Some(status)) => return Failure::lasting(format_args!("the driver crashed ({status})")),
                _ => thread::sleep(Duration::from_millis(10)),
            }
        }
        Failure::lasting("the driver crashed")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        let _ = process.kill();
        // Its memory on the GPU is free once it has ended. But a process that hangs in the system's kernel cannot end.
        let (ended, ending) = mpsc::channel();
        let _ = thread::Builder::new().spawn(move || ended.send(process.wait()));
        let _ = ending.recv_timeout(Duration::from_secs(2));
    }
}

fn timeout() -> Result<Duration, Failure> {
    let Some(text) = env::var_os("PACKWISE_GPU_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds =
        text.to_str().and_then(|text| text.trim().parse().ok()).filter(|seconds| (0.1..=1e6).contains(seconds));
    let invalid = || Failure::passing(format_args!("PACKWISE_GPU_TIMEOUT is {text:?}; give a number of seconds"));
    seconds.map(Duration::from_secs_f64).ok_or_else(invalid)
}

impl TrialProcess {
    /// The process starts with the first request, and again with the first after a failure.
    pub fn new(file: &Gguf, options: &Options) -> Self {
        Self { file: file.clone(), options: options.clone(), has_hung: false, cpu_time: Duration::ZERO, child: None }
    }

    pub fn adapter(&mut self) -> Result<Option<Adapter>, Failure> {
        self.ask(&Request::Adapter, timeout()?)
    }

    fn ask_gpu<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Failure> {
        self.ask(request, TIMEOUTS_PER_REQUEST * (timeout()? + self.cpu_time))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request, timeout: Duration) -> Result<T, Failure> {
        let unstarted = |error| Failure::passing(format_args!("the trial's process did not start ({error})"));
        let mut child = self.child.take().map_or_else(|| Child::start(&self.file), Ok).map_err(unstarted)?;
        // If the process has ended, the end of its output says so.
        let _ = writeln!(child.requests, "{}", serde_json::json!(request));
        let line = child.answers.recv_timeout(timeout);
        self.has_hung = line == Err(RecvTimeoutError::Timeout);
        let line = line.map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                Failure::lasting(format_args!("the driver did not answer in {:.0} s", timeout.as_secs_f64()))
            }
            RecvTimeoutError::Disconnected => child.ending(),
        })?;
        let answer = serde_json::from_str::<Result<T, Failure>>(&line).map_err(Failure::passing)??;
        self.child = Some(child);
        Ok(answer)
    }
}

impl Examiner for TrialProcess {
    fn open(&mut self) -> Result<(Vec<Variant>, Baseline), Failure> {
        let Options { threads, exact, kv_type, .. } = self.options;
        let updates = self.options.adapter.iter().flat_map(|adapter| adapter.updates());
        let lora = updates.map(|(name, update)| (name.clone(), update.rank)).collect();
        let setup = Setup { threads, exact, kv_type: kv_type.map(|kind| format!("{kind:?}")), lora };
        let names: Vec<String> = self.ask_gpu(&Request::Open(setup))?;
        let variants = Variant::ALL.into_iter().filter(|variant| names.iter().any(|name| name == variant.name()));

        let start = Instant::now();
        // The driver has no part in this.
        let baseline =
            self.ask(&Request::RunOnCpu, Duration::MAX).map_err(|failure| Failure::passing(failure.cause))?;
        self.cpu_time = start.elapsed();
        Ok((variants.collect(), baseline))
    }

    fn time(&mut self, tuning: Tuning) -> Result<Times, Failure> {
        self.ask_gpu(&Request::Time(tuning.to_string()))
    }

    fn check(&mut self, tuning: Tuning) -> Result<Accuracy, Failure> {
        self.ask_gpu(&Request::Check(tuning.to_string()))
    }
}
