//! The tools of a response: flattened for the model, with the way back to the client's names.

use std::collections::HashMap;

use dalsegno_runtime::Tool;

use crate::error::ApiError;
use crate::json::Field;
use crate::openai::tools;

/// The function that stands for the client's search among tools that it has not sent yet.
pub const SEARCH: &str = "tool_search";

/// Bytes in a namespace's name, which each of its tools repeats.
const MAX_NAMESPACE: usize = 256;

/// What the client calls a tool.
#[derive(Clone)]
pub enum Origin {
    Plain,
    Namespaced { namespace: String, name: String },
    Search,
}

#[derive(Default)]
pub struct Toolbox {
    pub tools: Vec<Tool>,
    /// By the name that the model sees.
    pub origins: HashMap<String, Origin>,
}

impl Toolbox {
    /// Reads a list of tools.
    pub fn parse(list: &Field) -> Result<Self, ApiError> {
        let mut toolbox = Self::default();
        for tool in list.items()? {
            match tool.get("type")?.string()? {
                Some("namespace") => toolbox.add_namespace(&tool)?,
                Some(SEARCH) if tool.get("execution")?.value() == "client" => {
                    let description = tool.get("description")?.string()?.map(String::from);
                    let input = tools::parameters(&tool)?;
                    toolbox.add(Tool { name: SEARCH.into(), description, input }, Origin::Search);
                }
                _ => tools::definition(&tool)?.into_iter().for_each(|tool| toolbox.add(tool, Origin::Plain)),
            }
        }
        Ok(toolbox)
    }

    /// Adds those of `other` that are new. A search may find a tool many times.
    pub fn merge(&mut self, other: Self) {
        for tool in other.tools {
            if !self.origins.contains_key(&tool.name) {
                let origin = other.origins[&tool.name].clone();
                self.add(tool, origin);
            }
        }
    }

    fn add_namespace(&mut self, field: &Field) -> Result<(), ApiError> {
        let name = field.get("name")?;
        let namespace = name.required_string()?;
        if namespace.len() > MAX_NAMESPACE {
            return Err(name.invalid(format_args!("must be at most {MAX_NAMESPACE} bytes long")));
        }
        // The namespace's own description is said once, before that of its first tool.
        let mut preface = field.get("description")?.string()?.filter(|text| !text.is_empty());
        for tool in field.get("tools")?.items()? {
            let Some(Tool { name, description, input }) = tools::definition(&tool)? else { continue };
            let paragraphs: Vec<&str> = preface.take().into_iter().chain(description.as_deref()).collect();
            let description = Some(paragraphs.join("\n\n"));
            let tool = Tool { name: tools::qualify(Some(namespace), &name), description, input };
            self.add(tool, Origin::Namespaced { namespace: namespace.into(), name });
        }
        Ok(())
    }

    fn add(&mut self, tool: Tool, origin: Origin) {
        self.origins.insert(tool.name.clone(), origin);
        self.tools.push(tool);
    }
}
