//! Answers the calls of hosts. A host is known by the key in its certificate, so a removed one is refused at once.

use axum::extract::Request;
use axum::response::Response;
use mayfly_api::PeerCertificate;
use mayfly_fleet::protocol::calls::{
    BeginUpload, Borrow, Call, ClaimVolume, Exchange, Fetch, FinishUpload, Join, MakeClaim, Release, Renew,
};
use mayfly_fleet::transport::peer::{answer, answer_within};
use mayfly_types::{Code, Error, Result};
use rustls::server::ParsedCertificate;

use crate::db::hosts;
use crate::members::{claims, enrolment, exchange, saved};
use crate::model::host::Host;
use crate::state::control::Control;
use crate::state::secrets::HostKey;

/// A host that joins has shown no certificate, so it may send little.
const JOIN_BYTES: usize = 16 * 1024;

/// A host that has shown its certificate.
pub struct Member {
    pub host: Host,
    key: Vec<u8>,
}

pub async fn identify(control: &Control, certificate: Option<PeerCertificate>) -> Result<Member> {
    let PeerCertificate(certificate) =
        certificate.ok_or_else(|| Code::Unauthorized.with("only the fleet's hosts are served here"))?;
    let key_info = ParsedCertificate::try_from(&certificate).map_err(Error::invalid)?.subject_public_key_info();
    let key = HostKey::within(&key_info).0.to_vec();
    let host = hosts::with_key(&control.db().await?, &key).await?;
    let host = host.ok_or_else(|| Code::Unauthorized.with("this host has been removed from the fleet"))?;
    Ok(Member { host, key })
}

pub async fn join(control: &Control, request: Request) -> Response {
    answer_within(request.into_body(), JOIN_BYTES, |join: Join| enrolment::join(control, join)).await
}

pub async fn serve(control: &Control, Member { host, key }: Member, request: Request) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let id = &host.id;
    Ok(match parts.uri.path() {
        Renew::PATH => answer(body, async |Renew {}| enrolment::enrolment(control, &host, &HostKey(&key))).await,
        Exchange::PATH => answer(body, |call: Exchange| exchange::exchange(control, &host, call)).await,
        MakeClaim::PATH => answer(body, |call: MakeClaim| claims::claim(control, id, call)).await,
        ClaimVolume::PATH => answer(body, |ClaimVolume(call)| claims::claim_volume(control, id, call)).await,
        Borrow::PATH => answer(body, |call: Borrow| saved::lend(control, id, call)).await,
        BeginUpload::PATH => answer(body, |call: BeginUpload| saved::begin_upload(control, id, call)).await,
        FinishUpload::PATH => {
            answer(body, async |FinishUpload { item }| saved::finish_upload(control, id, &item).await).await
        }
        Fetch::PATH => answer(body, async |Fetch { subject }| saved::fetch(control, &subject).await).await,
        Release::PATH => answer(body, async |Release { item }| saved::release_for_good(control, id, &item).await).await,
        path => return Err(Code::NotFound.with(format!("this control plane does not know the call {path:.200}"))),
    })
}
