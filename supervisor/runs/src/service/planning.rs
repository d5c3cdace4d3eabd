//! From a request to a plan. All that can be refused is refused here, before any credit is reserved.

use std::collections::BTreeSet;

use base64::Engine;
use bytes::Bytes;
use mayfly_broker::{Granted, Scrubber};
use mayfly_tenancy::Caller;
use mayfly_types::{CreateRun, DEFAULT_TEMPLATE, Encoding, Error, InputFile, Micros, Model, Result, limits};

use crate::models::Endpoint;
use crate::{Runs, files};

const DEFAULT_TIMEOUT_SECONDS: u64 = 900;
const DEFAULT_STEPS: u64 = 50;

pub enum Source {
    Given(Bytes),
    /// It is read only once the run starts.
    Uploaded(String),
}

pub struct Plan {
    /// Less its files.
    pub request: CreateRun,
    pub max_cost: Micros,
    pub timeout_seconds: u64,
    pub max_steps: u64,
    pub model: Model,
    pub endpoint: Endpoint,
    pub files: Vec<(String, Source)>,
    pub connections: Vec<Granted>,
    pub scrubber: Scrubber,
}

fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("`{field}` is missing")))
}

impl Runs {
    /// Gives its name and size too.
    async fn source(
        &self,
        caller: &Caller,
        InputFile { name, id, content, encoding }: InputFile,
    ) -> Result<(String, usize, Source)> {
        match (id, content) {
            (Some(id), None) => {
                let (file, is_once) = self.describe_file(&caller.org.id, id).await?;
                if is_once {
                    return Err(Error::invalid("a zero-retention run's file can only be downloaded"));
                }
                Ok((name.unwrap_or(file.name), file.size_bytes.0 as usize, Source::Uploaded(file.id)))
            }
            (None, Some(content)) => {
                let bytes = match encoding.unwrap_or_default() {
                    Encoding::Utf8 => Ok(content.into()),
                    Encoding::Base64 => base64::engine::general_purpose::STANDARD.decode(content),
                };
                let bytes: Vec<u8> = bytes.map_err(|_| Error::invalid("a file's `content` is not base64"))?;
                Ok((required("files[].name", name)?, bytes.len(), Source::Given(bytes.into())))
            }
            _ => Err(Error::invalid("a file takes either `id` or `content`")),
        }
    }

    async fn sources(&self, caller: &Caller, given: Vec<InputFile>) -> Result<Vec<(String, Source)>> {
        limits::at_most("files", given.len(), limits::FILES_PER_RUN, "entries")?;
        let mut sources = Vec::new();
        let mut names = BTreeSet::<String>::new();
        let mut total = 0;
        for file in given {
            let (name, size, source) = self.source(caller, file).await?;
            files::check_name(&name)?;
            let path = format!("{name}/");
            if names.iter().any(|other| other.starts_with(&path) || path.starts_with(other)) {
                return Err(Error::invalid(format!("`files` has {name:?} twice, or as both a file and a directory")));
            }
            total += size;
            names.insert(path);
            sources.push((name, source));
        }
        limits::at_most("files", total, limits::FILE_BYTES_PER_RUN, "bytes").map(|()| sources)
    }

    /// A workflow has been put in already.
    pub(crate) async fn plan(&self, caller: &Caller, mut request: CreateRun) -> Result<Plan> {
        limits::filled("prompt", required("prompt", request.prompt.as_ref())?, limits::PROMPT_BYTES)?;
        request
            .input
            .iter()
            .try_for_each(|input| limits::at_most("input", input.to_string().len(), limits::PROMPT_BYTES, "bytes"))?;
        let max_cost = required("max_cost_micros", request.max_cost_micros)?;
        let timeout_seconds = request.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let max_steps = request.max_steps.unwrap_or(DEFAULT_STEPS);
        limits::within("max_cost_micros", max_cost.0, limits::MICROS)?;
        limits::within("timeout_seconds", timeout_seconds, limits::RUN_SECONDS)?;
        limits::within("max_steps", max_steps, limits::RUN_STEPS)?;
        limits::metadata(&request.metadata)?;
        request.web.iter().try_for_each(mayfly_broker::check_web)?;
        let template = request.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
        limits::filled("template", template, limits::NAME_BYTES)?;
        self.sandboxes.require_possible(&caller.org, self.sandboxes.template(caller, template).await?.defaults)?;
        let (model, endpoint) = self.open_model(required("model", request.model.clone())?).await?;
        if request.zero_data_retention == Some(true) && !model.zero_retention {
            return Err(Error::invalid(format!(
                "`zero_data_retention` needs a model marked `zero_retention`, and {:?} is not",
                model.name
            )));
        }
        if let Some(schema) = &request.output_schema {
            self.check_schema(&caller.org.id, "output_schema", schema, None).await?;
        }
        if let Some(callback) = &request.callback {
            self.check_callback(callback).await?;
        }
        let files = self.sources(caller, std::mem::take(&mut request.files)).await?;
        let connections = self.broker.open_all(&caller.org.id, &request.connections).await?;
        let own = endpoint.api_key.iter().chain(request.callback.as_ref().map(|callback| &callback.secret));
        // A word such as `none`, which a local server takes for a key, would be masked wherever it stood.
        let own = own.filter(|secret| secret.len() >= 8);
        let scrubber = Scrubber::new(own.chain(connections.iter().flat_map(|granted| &granted.secrets)))?;
        Ok(Plan { request, max_cost, timeout_seconds, max_steps, model, endpoint, files, connections, scrubber })
    }
}
