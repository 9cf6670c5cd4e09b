#!/usr/bin/env bash
# Makes, once, the network, firewall rules and service accounts that gcp.yaml needs.
#   cluster/gcp-setup.sh my-project my-bucket 203.0.113.7/32
set -euo pipefail
usage="usage: $0 PROJECT BUCKET SSH_FROM [REGION]"
project=${1:?$usage} bucket=${2:?$usage} ssh_from=${3:?$usage} region=${4:-us-central1}
if [[ ! $ssh_from, =~ ^([0-9.]+(/([89]|[12][0-9]|3[0-2]))?,)+$ ]]; then
    echo "error: SSH_FROM is $ssh_from; give your own addresses, with a prefix from /8 to /32" >&2
    exit 2
fi
head=distlm-head@$project.iam.gserviceaccount.com node=distlm-node@$project.iam.gserviceaccount.com
export CLOUDSDK_CORE_PROJECT=$project

gcloud iam service-accounts create distlm-head
gcloud iam service-accounts create distlm-node
gcloud iam roles create distlmBucket --project="$project" \
    --permissions=storage.buckets.get,storage.objects.list,storage.objects.get,storage.objects.create,storage.objects.delete

# The default network lets all its machines reach one another. A new one admits only what a rule names.
gcloud compute networks create distlm --subnet-mode=custom
gcloud compute networks subnets create distlm --network=distlm --region="$region" --range=10.64.0.0/20
gcloud compute firewall-rules create distlm-nodes --network=distlm --target-tags=distlm --source-tags=distlm --allow=tcp
gcloud compute firewall-rules create distlm-ssh --network=distlm --target-tags=distlm --source-ranges="$ssh_from" --allow=tcp:22

for account in "$head" "$node"; do
    gcloud storage buckets add-iam-policy-binding "gs://$bucket" --member="serviceAccount:$account" \
        --role="projects/$project/roles/distlmBucket"
done
# The head's autoscaler starts and deletes the workers.
gcloud projects add-iam-policy-binding "$project" --member="serviceAccount:$head" --role=roles/compute.instanceAdmin.v1 --condition=None
gcloud iam service-accounts add-iam-policy-binding "$node" --member="serviceAccount:$head" --role=roles/iam.serviceAccountUser
