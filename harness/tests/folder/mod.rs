//! A scratch folder in which tests run pmucheck from a shell.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

pub struct Folder(pub TempDir);

pub struct Ended {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.write(name, content);
        self
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.arg("-c").arg(script.replace("pmucheck", "\"$0\"")).arg(env!("CARGO_BIN_EXE_pmucheck"));
        command.current_dir(self.0.path()).env_remove("CLICOLOR_FORCE").env_remove("COLUMNS");
        command
    }

    pub fn sh(&self, script: &str) -> Ended {
        let output = self.command(script).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ended { code: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    pub fn expect(&self, script: &str, code: i32) -> Ended {
        self.expect_words(script, code, "")
    }

    /// `script` must exit with `code`, and print `words` on either stream.
    #[track_caller]
    pub fn expect_words(&self, script: &str, code: i32, words: &str) -> Ended {
        let ended = self.sh(script);
        let text = format!("{}{}", ended.out, ended.err);
        assert!(ended.code == code && text.contains(words), "{script}: exit {}\n{text}", ended.code);
        ended
    }
}
