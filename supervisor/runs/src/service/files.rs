//! The API's calls for the files of runs.

use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{OrgId, Result, RunFile, UploadFile};

use crate::service::front::Runs;
use crate::shared::files::OpenedFile;

impl Runs {
    pub async fn upload(
        &self,
        caller: &Caller,
        request: UploadFile,
        content: Vec<u8>,
        idempotency_key: IdempotencyKey,
    ) -> Result<RunFile> {
        self.file_store.upload(caller, request, content, idempotency_key).await
    }

    /// Lists files, newest first. A zero-retention run's files are named only in its output.
    pub async fn files(&self, caller: &Caller) -> Result<Vec<RunFile>> {
        self.file_store.list(&caller.org.id).await
    }

    /// Reads a file. Reading a zero-retention run's file deletes it.
    pub async fn read_file(&self, org: &OrgId, id: String) -> Result<OpenedFile> {
        self.file_store.read(org, id).await
    }

    pub async fn delete_file(&self, org: &OrgId, id: String) -> Result<()> {
        self.file_store.delete(org, id).await
    }
}
