//! What the server owes the web pages, and `/openapi.json`. The pages themselves are tested in `tests/web`.

use crate::harness::Server;

const KEYS: [&str; 5] = ["greeter", "--api-key", "root", "--inference-key", "user"];

#[test]
fn the_pages_need_no_key_but_pass_the_guards_and_come_with_their_policy() {
    let server = Server::start(&KEYS);
    for (path, kind) in [("/", "text/html"), ("/web/app.js", "text/javascript"), ("/web/styles/base.css", "text/css")] {
        let response = server.get(path, &[]);
        let header = |name: &str| response.headers[name].to_str().unwrap();
        assert!(response.status == 200 && header("content-type").starts_with(kind), "{path}");
        assert!(header("content-security-policy").starts_with("default-src 'none'; script-src 'self';"));
        assert_eq!(server.get(path, &[("origin", "http://other.example")]).status, 403);
    }
    assert_eq!(server.get("/web/none.js", &[]).status, 401);
}

#[test]
fn every_operation_of_the_document_exists_and_needs_the_rights_that_it_states() {
    let server = Server::start(&KEYS);
    let document = server.get("/openapi.json", &[("x-api-key", "user")]).json();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/chat/completions"));
    for (path, methods) in paths {
        for (method, operation) in methods.as_object().unwrap() {
            let send =
                |key| server.send(&method.to_uppercase(), &path.replace(['{', '}'], ""), &[("x-api-key", key)], "");
            let response = send("root");
            assert!(response.status != 405 && !response.text.contains("unknown_url"), "{method} {path}");
            assert_eq!(send("user").status == 403, operation["description"] == "An admin route.", "{method} {path}");
            assert_eq!(send("wrong").status == 401, operation["security"].is_null(), "{method} {path}");
        }
    }
}
