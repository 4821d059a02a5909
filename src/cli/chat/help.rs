//! The chat's commands, as /help shows them and as Tab completes them.

pub struct Command {
    pub name: &'static str,
    pub operands: &'static str,
    purpose: &'static str,
}

const fn command(name: &'static str, operands: &'static str, purpose: &'static str) -> Command {
    Command { name, operands, purpose }
}

pub const COMMANDS: [Command; 12] = [
    command("/read", "FILE [TEXT]", "put a file before your next message, or before TEXT"),
    command("/set", "[NAME VALUE]", r#"show the decoding options, or change one; VALUE may be "default""#),
    command("/system", "TEXT", "replace the system message; without a text, remove it"),
    command("/tool", "TEXT", "give the result of the model's next tool call"),
    command("/retry", "", "answer the last message again, with another seed"),
    command("/undo", "", "take back the last message and its answer"),
    command("/clear", "", "start again, keeping the system message"),
    command("/stats", "", "the last answer's speed and seed, and the context in use"),
    command("/save", "FILE", "write the messages as JSON"),
    command("/load", "FILE", "go on from saved messages"),
    command("/help", "", "show this"),
    command("/exit", "", "leave, as Ctrl-D does"),
];

const KEYS: &str = r#"Tab completes a command, an option or a file's name. Ctrl-C stops an answer.
For several lines: paste them, press Alt-Enter, end a line with \, or put them between two """."#;

pub fn help() -> String {
    let line =
        |Command { name, operands, purpose }: &Command| format!("{:19}{purpose}\n", format!("{name} {operands}"));
    COMMANDS.iter().map(line).collect::<String>() + KEYS
}
