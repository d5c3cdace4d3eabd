//! What the supervisor needs to know of a Dockerfile. It is buildah that interprets it.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_types::{Error, Result, limits};
use parse_dockerfile::Instruction;

/// An image whose name starts so is a template of this host.
const OWN: &str = "mayfly/";

#[derive(Debug, Clone)]
pub struct Dockerfile {
    pub text: String,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
}

/// What buildah says as it begins an instruction, such as `[1/2] STEP 3/5: RUN make`.
#[derive(Debug, Clone, PartialEq)]
pub struct Progress {
    stage: usize,
    step: usize,
    steps: usize,
    pub instruction: String,
}

impl Progress {
    pub fn parse(line: &str) -> Option<Self> {
        // The last step's output may have left its line unended.
        let (before, rest) = line.split_once("STEP ")?;
        let stage =
            before.strip_suffix("] ").and_then(|before| before.rsplit_once('[')).map_or("1/1", |(_, stage)| stage);
        let (step, instruction) = rest.split_once(": ")?;
        let stage = stage.split_once('/')?.0;
        let (step, steps) = step.split_once('/')?;
        Some(Self {
            stage: stage.parse().ok()?,
            step: step.parse().ok()?,
            steps: steps.parse().ok()?,
            instruction: instruction.into(),
        })
    }
}

/// Where its keyword begins.
fn offset(instruction: &Instruction<'_>) -> Option<usize> {
    let keyword = match instruction {
        Instruction::Add(one) => &one.add,
        Instruction::Arg(one) => &one.arg,
        Instruction::Copy(one) => &one.copy,
        Instruction::Env(one) => &one.env,
        Instruction::Expose(one) => &one.expose,
        Instruction::Label(one) => &one.label,
        Instruction::Run(one) => &one.run,
        Instruction::Shell(one) => &one.shell,
        Instruction::User(one) => &one.user,
        Instruction::Volume(one) => &one.volume,
        Instruction::Workdir(one) => &one.workdir,
        _ => return None,
    };
    Some(keyword.span.start)
}

impl Dockerfile {
    pub fn new(file: &[u8], args: BTreeMap<String, String>, target: Option<String>) -> Result<Self> {
        limits::env("arg", &args)?;
        let text =
            mayfly_devcontainer::text_of(file).map_err(|error| Error::invalid(format!("the Dockerfile: {error}")))?;
        Ok(Self { text: format!("{}\n", text.trim_end()), args, target })
    }

    pub fn of_image(field: &str, image: &str) -> Result<Self> {
        let is_plain = image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
        if !is_plain || !image.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Err(Error::invalid(format!("`{field}` is not an image's name: {:?}", format!("{image:.200}"))));
        }
        Self::new(format!("FROM {image}").as_bytes(), BTreeMap::new(), None)
    }

    /// The templates that it may use. A name can be put together from arguments, so any mention counts.
    pub fn mentions(&self) -> BTreeSet<String> {
        let lines = self.text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words = lines.chain(self.args.values().map(String::as_str)).flat_map(|text| {
            text.split(|c: char| c.is_whitespace() || "=\"',}".contains(c)).flat_map(|word| word.split(":-"))
        });
        words.filter_map(|word| Some(word.strip_prefix(OWN)?.trim_end_matches(":latest").to_owned())).collect()
    }

    /// The templates that its stages start from, as far as that can be told without its arguments.
    pub fn bases(&self) -> Vec<String> {
        let Ok(parsed) = parse_dockerfile::parse(&self.text) else { return Vec::new() };
        let base = |image: &str| Some(image.strip_prefix(OWN)?.trim_end_matches(":latest").to_owned());
        parsed.stages().filter_map(|stage| base(&stage.from.image.value)).collect()
    }

    /// The template that it names, if it does nothing else.
    pub fn only_base(&self) -> Option<String> {
        let is_bare = parse_dockerfile::parse(&self.text).is_ok_and(|parsed| parsed.instructions.len() == 1);
        self.bases().pop().filter(|_| is_bare && self.target.is_none())
    }

    /// The line of the instruction that was begun last, or else of what cannot be parsed.
    pub fn line_of(&self, progress: Option<&Progress>) -> Option<u64> {
        let parsed = match parse_dockerfile::parse(&self.text) {
            Ok(parsed) => parsed,
            Err(error) => return Some(error.line() as u64).filter(|line| *line > 0),
        };
        let Progress { stage, step, steps, .. } = progress?;
        let stage = parsed.stages().nth(stage.checked_sub(1)?)?;
        // What buildah adds to a stage comes straight after its FROM, so steps are counted from the end.
        let at = match stage.instructions.len().checked_sub(steps.checked_sub(*step)? + 1).filter(|_| *step > 1) {
            Some(index) => offset(&stage.instructions[index])?,
            None => stage.from.from.span.start,
        };
        Some(self.text[..at].matches('\n').count() as u64 + 1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TEXT: &str = "# from mayfly/comment\nARG B=mayfly/tools\nfrom mayfly/base AS one\nrun <<END\nRUN a\nEND\n\
                        \tRUN b \\\n  # note\n  c\n\nFROM ${X:-mayfly/other:latest}\nCOPY --from=one /opt/mayfly/no /\n";

    fn read(text: &str) -> Dockerfile {
        Dockerfile::new(text.as_bytes(), BTreeMap::new(), None).unwrap()
    }

    #[test]
    fn steps_lead_back_to_their_lines() {
        let file = read(&format!("\u{feff}{}", TEXT.replace('\n', "\r\n")));
        assert_eq!(file.text, TEXT);
        assert_eq!(Vec::from_iter(file.mentions()), ["base", "other", "tools"]);
        for (said, line) in
            [("[1/2] STEP 1/3", 3), ("[1/2] STEP 2/3", 4), ("[1/2] STEP 4/4", 7), ("[done][2/2] STEP 2/2", 12)]
        {
            assert_eq!(file.line_of(Progress::parse(&format!("{said}: X")).as_ref()), Some(line), "{said}");
        }
        assert_eq!(read("FROM a\nRUN b\nRNU c").line_of(None), Some(3));
        assert_eq!((file.only_base(), read("# a\nfrom mayfly/x").only_base()), (None, Some("x".into())));
    }

    proptest! {
        #[test]
        fn whatever_a_build_says_names_no_line_outside_the_file(said in "(\\[[0-3]/2\\] )?STEP [0-9]/[0-9]: é") {
            prop_assert!(read(TEXT).line_of(Progress::parse(&said).as_ref()).is_none_or(|line| (3..=12).contains(&line)));
        }
    }
}
