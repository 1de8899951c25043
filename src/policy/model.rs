//! Recognises the requests and the hosts with which an agent asks its model.

use super::HostName;

/// The ends of the paths of Anthropic's, OpenAI's and Google's APIs, and of those that copy them;
/// then those of Vertex AI and Amazon Bedrock.
const PATH_ENDS: [&str; 11] = [
    "/v1/messages",
    "/responses",
    "/chat/completions",
    ":generateContent",
    ":streamGenerateContent",
    ":rawPredict",
    ":streamRawPredict",
    "/invoke",
    "/invoke-with-response-stream",
    "/converse",
    "/converse-stream",
];

const HOSTS: [&str; 6] = [
    "api.anthropic.com",
    "api.openai.com",
    "chatgpt.com",
    "cloudcode-pa.googleapis.com",
    "generativelanguage.googleapis.com",
    "openrouter.ai",
];

/// Whether a request to this path, which has no query, asks a model.
pub fn is_model_path(path: &str) -> bool {
    PATH_ENDS.iter().any(|end| path.ends_with(end))
}

/// Whether the host is known to serve models, for traffic whose requests cannot be seen.
pub fn is_model_host(name: &HostName) -> bool {
    let name = name.as_str();
    HOSTS.contains(&name)
        || name.ends_with("aiplatform.googleapis.com")
        || name.ends_with(".openai.azure.com")
        || name.starts_with("bedrock-runtime.") && name.ends_with(".amazonaws.com")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_for_an_answer_counts() {
        for path in [
            "/v1/messages",
            "/v1/responses",
            "/backend-api/codex/responses",
            "/v1/chat/completions",
            "/v1beta/models/gemini-pro:streamGenerateContent",
            "/v1internal:generateContent",
        ] {
            assert!(is_model_path(path), "{path}");
        }
        for path in ["/", "/v1/messages/count_tokens", "/v1/models", "/v1/models/m:countTokens"] {
            assert!(!is_model_path(path), "{path}");
        }
        let hosts = ["api.anthropic.com", "us-east5-aiplatform.googleapis.com", "pypi.org"];
        assert_eq!(hosts.map(|it| is_model_host(&it.parse().unwrap())), [true, true, false]);
    }
}
