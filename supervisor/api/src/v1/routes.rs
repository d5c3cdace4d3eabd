//! Every route. The OpenAPI document is made from the same list, so neither can lack what the other has.

use std::sync::Arc;

use mayfly_types::Error;
use utoipa::openapi::path::{ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{OpenApi, PartialSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::backend::Backend;
use crate::v1::admin::{appliance, fleet, host, identity, people, reports, shares, tenancy};
use crate::v1::agents::{connections, credits, models, runs, workflows};
use crate::v1::builds::{environments, templates};
use crate::v1::generators;
use crate::v1::guest::{exec, files, processes, repl};
use crate::v1::sandboxes::{disposal, external, lifecycle, logs, ports, states};
use crate::v1::storage::{archives, databases, snapshots, store, volumes};

#[derive(OpenApi)]
#[openapi(
    info(title = "Mayfly", description = "Disposable microVMs, each destroyed with a receipt."),
    components(schemas(Error)),
    security(("key" = [])),
)]
struct Document;

pub fn routes() -> OpenApiRouter<Arc<Backend>> {
    OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(host::ready))
        .routes(routes!(host::doctor))
        .routes(routes!(host::me))
        .routes(routes!(templates::templates))
        .routes(routes!(templates::get_template, templates::change_template, templates::delete_template))
        .routes(routes!(templates::build_template))
        .routes(routes!(templates::builds))
        .routes(routes!(templates::get_build))
        .routes(routes!(templates::cancel_build))
        .routes(routes!(templates::build_log))
        .routes(routes!(environments::register_repository, environments::repositories))
        .routes(routes!(environments::change_repository, environments::remove_repository))
        .routes(routes!(environments::deliver))
        .routes(routes!(environments::prebuild))
        .routes(routes!(environments::prebuild_directory))
        .routes(routes!(environments::create_environment))
        .routes(routes!(environments::update_source))
        .routes(routes!(environments::patch))
        .routes(routes!(lifecycle::create, lifecycle::list))
        .routes(routes!(lifecycle::get, disposal::destroy))
        .routes(routes!(lifecycle::lifecycle, lifecycle::change_lifecycle))
        .routes(routes!(lifecycle::heartbeat))
        .routes(routes!(lifecycle::network, lifecycle::set_network))
        .routes(routes!(lifecycle::metrics))
        .routes(routes!(lifecycle::spending))
        .routes(routes!(logs::logs))
        .routes(routes!(exec::exec))
        .routes(routes!(exec::exec_stream))
        .routes(routes!(processes::start, processes::list_processes))
        .routes(routes!(processes::get_process, processes::kill))
        .routes(routes!(processes::output))
        .routes(routes!(processes::acknowledge))
        .routes(routes!(processes::stdin))
        .routes(routes!(processes::signal))
        .routes(routes!(processes::resize))
        .merge(repl::routes())
        .routes(routes!(files::read, files::write, files::remove))
        .routes(routes!(files::list_directory))
        .routes(routes!(files::stat))
        .routes(routes!(files::diff))
        .routes(routes!(ports::ports))
        .routes(routes!(ports::set_previews))
        .routes(routes!(ports::preview_link))
        .routes(routes!(ports::tunnel))
        .routes(routes!(ports::admit_ssh_key, ports::ssh))
        .routes(routes!(states::pause))
        .routes(routes!(states::resume))
        .routes(routes!(states::hibernate))
        .routes(routes!(states::wake))
        .routes(routes!(states::fork))
        .routes(routes!(states::fork_tree))
        .routes(routes!(states::promote))
        .routes(routes!(snapshots::take_snapshot))
        .routes(routes!(snapshots::snapshots))
        .routes(routes!(snapshots::get_snapshot, snapshots::change_snapshot, snapshots::delete_snapshot))
        .routes(routes!(volumes::create_volume, volumes::volumes))
        .routes(routes!(volumes::get_volume, volumes::change_volume, volumes::delete_volume))
        .routes(routes!(volumes::save_copy))
        .routes(routes!(databases::create_database, databases::databases))
        .routes(routes!(databases::get_database, databases::change_database, databases::delete_database))
        .routes(routes!(databases::database_deletion))
        .routes(routes!(databases::database_connection))
        .routes(routes!(databases::clone_database))
        .routes(routes!(databases::wake_database))
        .routes(routes!(databases::hibernate_database))
        .routes(routes!(databases::reset_database_credentials))
        .routes(routes!(databases::fail_over_database))
        .routes(routes!(databases::seed_database))
        .routes(routes!(databases::database_log))
        .routes(routes!(databases::back_up_database, databases::database_backups))
        .routes(routes!(databases::delete_database_backup))
        .routes(routes!(archives::export_snapshot))
        .routes(routes!(archives::export_volume))
        .routes(routes!(archives::import_snapshot))
        .routes(routes!(archives::import_volume))
        .routes(routes!(archives::backup))
        .routes(routes!(archives::master_key))
        .routes(routes!(store::kept))
        .routes(routes!(store::verify_store))
        .routes(routes!(store::collect_store))
        .routes(routes!(store::tier_store))
        .routes(routes!(disposal::receipt))
        .routes(routes!(disposal::receipts))
        .routes(routes!(disposal::audit))
        .routes(routes!(disposal::repair))
        .routes(routes!(external::register, external::resources))
        .routes(routes!(external::abandon))
        .routes(routes!(external::create_sandbox_key))
        .routes(routes!(runs::create_run, runs::runs))
        .routes(routes!(runs::get_run))
        .routes(routes!(runs::cancel_run))
        .routes(routes!(runs::run_events))
        .routes(routes!(runs::deliveries))
        .routes(routes!(runs::upload_file, runs::run_files))
        .routes(routes!(runs::download_file, runs::delete_file))
        .routes(routes!(models::register_model, models::models))
        .routes(routes!(models::remove_model))
        .routes(routes!(models::test_model))
        .routes(routes!(credits::add_credits, credits::credits))
        .routes(routes!(credits::postings))
        .routes(routes!(connections::create_connection, connections::connections))
        .routes(routes!(connections::delete_connection))
        .routes(routes!(connections::replace_credentials))
        .routes(routes!(workflows::create_workflow, workflows::workflows))
        .routes(routes!(workflows::get_workflow, workflows::replace_workflow, workflows::delete_workflow))
        .routes(routes!(workflows::preview_schedule))
        .routes(routes!(workflows::create_schedule, workflows::schedules))
        .routes(routes!(workflows::get_schedule, workflows::delete_schedule))
        .routes(routes!(workflows::pause_schedule))
        .routes(routes!(workflows::resume_schedule))
        .routes(routes!(workflows::run_schedule))
        .routes(routes!(workflows::schedule_starts))
        .routes(routes!(tenancy::create_org, tenancy::orgs))
        .routes(routes!(tenancy::set_quota))
        .routes(routes!(tenancy::set_developer_quota))
        .routes(routes!(tenancy::set_org_previews))
        .routes(routes!(tenancy::set_retention))
        .routes(routes!(tenancy::create_key, tenancy::keys))
        .routes(routes!(tenancy::revoke_key))
        .routes(routes!(
            identity::identity_provider,
            identity::set_identity_provider,
            identity::remove_identity_provider
        ))
        .routes(routes!(identity::unbind_person))
        .routes(routes!(identity::create_trust_rule, identity::trust_rules))
        .routes(routes!(identity::delete_trust_rule))
        .routes(routes!(people::create_person, people::people))
        .routes(routes!(people::change_person, people::remove_person))
        .routes(routes!(people::owned))
        .routes(routes!(shares::shares, shares::share))
        .routes(routes!(reports::usage))
        .routes(routes!(reports::usage_report))
        .routes(routes!(reports::events))
        .routes(routes!(reports::latest_events))
        .routes(routes!(host::scrape))
        .routes(routes!(host::drain, host::set_drain))
        .routes(routes!(fleet::hosts))
        .routes(routes!(fleet::drain_host))
        .routes(routes!(fleet::declare_host_lost))
        .routes(routes!(fleet::remove_host))
        .routes(routes!(fleet::create_join_token))
        .routes(routes!(fleet::revoke_join_token))
        .routes(routes!(appliance::host_status))
        .routes(routes!(appliance::host_logs))
        .routes(routes!(appliance::host_config, appliance::set_host_config))
        .routes(routes!(appliance::host_ca))
        .routes(routes!(appliance::recovery_key))
        .routes(routes!(appliance::update))
        .routes(routes!(appliance::add_pack))
        .routes(routes!(appliance::remove_pack))
        .routes(routes!(appliance::rollback))
        .routes(routes!(appliance::reboot))
        .routes(routes!(appliance::reset))
        .routes(routes!(appliance::support_bundle))
}

pub fn openapi() -> serde_json::Value {
    let mut document = routes().into_openapi();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let error = Content::new(Some(Ref::from_schema_name("Error")));
    let failure = ResponseBuilder::new().description("What went wrong").content("application/json", error).build();
    let idempotency_key = ParameterBuilder::new()
        .name("Idempotency-Key")
        .parameter_in(ParameterIn::Header)
        .schema(Some(String::schema()));
    let idempotency_key =
        idempotency_key.description(Some("For a day, a repeat of the request gets the first reply")).build();
    for path in document.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), failure.clone().into());
            if operation.responses.responses.contains_key("201") {
                operation.parameters.get_or_insert_default().push(idempotency_key.clone().into());
            }
        }
    }
    let mut document = serde_json::json!(document);
    generators::suit(&mut document);
    document
}
